"""The shared timer behaves as `asyncio.timeout` does."""

import asyncio

import pytest

from earmark.agents._timeouts import Timeout


async def sleep_within(limit_s, sleep_s):
    try:
        with Timeout() as timeout:
            if limit_s is not None:
                timeout.after(limit_s)
            await asyncio.sleep(sleep_s)
    except TimeoutError:
        assert timeout.expired and not asyncio.current_task().cancelling()
        return "timed out"
    return "finished"


async def test_each_of_many_limits_applies_to_its_own_block():
    cases = [(60, 0.01), (0.02, 60), (None, 0.03), (0.001, 60), (0.04, 60)]
    outcomes = await asyncio.gather(*(sleep_within(*case) for case in cases))
    assert outcomes == ["finished", "timed out", "finished", "timed out", "timed out"]


async def test_limit_of_a_block_that_has_ended_cancels_nothing():
    with Timeout() as timeout:
        timeout.after(0.001)
    await asyncio.sleep(0.03)
    assert not timeout.expired


async def test_outer_limit_passes_through_an_inner_block():
    with pytest.raises(TimeoutError), Timeout() as outer:
        outer.after(0.001)
        await sleep_within(60, 60)
    assert outer.expired


async def test_limit_can_only_come_closer():
    with pytest.raises(TimeoutError), Timeout() as timeout:
        timeout.after(0.001)
        timeout.after(60)
        await asyncio.sleep(30)


async def test_cancellation_that_comes_with_the_timeout_is_not_swallowed():
    async def work():
        with Timeout() as timeout:
            timeout.expire()
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

    await asyncio.wait([task := asyncio.create_task(work())])
    assert task.cancelled()


def test_each_event_loop_has_a_timer_of_its_own():
    assert [asyncio.run(sleep_within(limit_s, 0.05)) for limit_s in (60, 0.001)] == ["finished", "timed out"]
