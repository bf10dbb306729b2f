from hypothesis import given
from hypothesis import strategies as st

from commtune.engines.routing import Router
from commtune.engines.serverlog import ServerLog, compare, read_log

ALL = "out of potential backends: ['QUICK_REDUCE', 'AITER_CUSTOM', 'CUSTOM', 'PYNCCL']."
ORDER = "all-reduce backends (in dispatch order)"
TP = f"Using ['QUICK_REDUCE', 'CUSTOM'] {ORDER} for group 'tp:0' {ALL}"
DP = f"Using ['PYNCCL'] {ORDER} for group 'dp:0' {ALL}"
MINIMUM = "\x1b[1;36m(Worker)\x1b[0;0m INFO Custom quick allreduce: min size override = 3 MB"


def test_only_the_tensor_parallel_groups_first_list_counts():
    assert read_log(DP) == ServerLog(groups={"dp:0": ["PYNCCL"]})
    log = read_log(f"{TP}\r\n{DP}\r\n")
    assert (log.quick_reduce, log.custom) == (True, "own")


def test_one_ranks_failure_is_not_overruled_by_another():
    log = read_log(
        "[TP1] Setup Custom allreduce failed with x\n[TP0] [AR] Using AiterCustomAllreduce"
    )
    assert (log.custom, log.quick_reduce) == ("off", None)
    assert log.problems == ["Setup Custom allreduce failed with x"]


def test_the_log_confirms_or_contradicts_a_setting(server):
    log = read_log(f"{MINIMUM}\n{TP}")
    same = Router(server("QR_QUANTIZATION=INT4 QR_MIN_SIZE_BYTES_MB=3"))
    assert compare(log, same) == (["quick_reduce", "custom", "minimum"], [])
    other = Router(server("QR_QUANTIZATION=INT4"))
    assert compare(log, other)[1] == ["the log has minimum 3 MiB, not 2 MiB"]


@given(st.lists(st.text(max_size=40), max_size=5))
def test_other_lines_change_nothing(noise):
    assert read_log("\n".join([*noise, MINIMUM, *noise, TP])) == read_log(f"{MINIMUM}\n{TP}")
