"""`tarry launch`: starts a script's processes, watches them, and stops them together.

Each host has a supervisor, whose children are workers. Workers report to their supervisor, which
passes that on to the hub on host 0, where a referee decides whether the job can go on. No tensor
travels this way: XLA's collectives have connections of their own.
"""
