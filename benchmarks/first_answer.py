"""The program that `startup` times: embed one sentence with MiniLM, and print the result.

    python -m benchmarks.first_answer tarry|onnxruntime SOURCE TOKENIZER THREADS

It imports nothing else from the benchmarks. Its one line of output is the clock at the end of each
stage, and then the embedding.
"""

import sys
import time

SENTENCE = "A lazy tensor compiler should give its first answer before you look up."


def main(library: str, source: str, tokenizer: str, threads: str) -> None:
    import numpy as np
    from tokenizers import Tokenizer

    reader = Tokenizer.from_file(tokenizer)
    reader.no_padding()
    ids = np.array([reader.encode(SENTENCE).ids])
    mask, types = np.ones_like(ids), np.zeros_like(ids)
    stages = [time.monotonic()]
    if library == "tarry":
        import tarry.models

        stages.append(time.monotonic())
        model = tarry.models.load(source)
        stages.append(time.monotonic())
        hidden = model(ids, mask, types).numpy()
    else:
        import onnxruntime

        stages.append(time.monotonic())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        stages.append(time.monotonic())
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        [hidden] = session.run(None, inputs)
    embedding = hidden[0].mean(axis=0).tolist()
    print(*stages, time.monotonic(), *embedding, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
