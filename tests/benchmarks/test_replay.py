import gzip
import json
import sys


def recording(label, steps):
    messages = [{"role": "user", "content": "Fix the bug."}]
    for step in range(steps):
        call = {"id": f"c{step}", "function": {"name": "view", "arguments": json.dumps({"file": step})}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"line {step} " * 1_000})
    messages += [{"role": "assistant", "content": "Is that all?"}, {"role": "user", "content": "Yes."}]
    return {"label": label, "id": f"{label}-{steps}", "messages": messages}


def test_long_healthy_runs_are_replayed_whole_and_compared_with_a_baseline(run_benchmark, tmp_path):
    recordings = [recording("healthy", 11), recording("healthy", 2), recording("stuck", 11)]
    path = tmp_path / "runs.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, recordings)).encode()))
    figures = run_benchmark("replay.py", path, "--baseline", sys.executable, "--json")
    [ample], [tight] = (figures[kind]["current"]["runs"] for kind in ("ample", "tight"))
    assert (ample["id"], ample["steps"], ample["status"]) == ("healthy-11", 12, "complete")
    assert 0 < tight["bill"] <= tight["budget"] < ample["budget"]
    assert figures["ample"]["bill_ratio"] == 1
