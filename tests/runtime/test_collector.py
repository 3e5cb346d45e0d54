import gc

import pytest

from tarry.runtime import collector


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_left_as_it_was_found_even_after_an_error(was_enabled):
    try:
        if not was_enabled:
            gc.disable()
        with pytest.raises(ZeroDivisionError), collector.paused():
            with collector.paused():
                pass
            assert not gc.isenabled()
            raise ZeroDivisionError
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
