"""The headers through which a client and a gateway speak of a call. Names in them are percent-encoded UTF-8."""

KEY_PREFIX = "earmark_"
"""A gateway's keys start with this, which is how a runtime knows that it is pointed at one."""

RUN = "X-Earmark-Run"
FEATURE = "X-Earmark-Feature"
AGENT = "X-Earmark-Agent"
RUN_CAP = "X-Earmark-Run-Cap"
INPUT_BOUND = "X-Earmark-Input-Bound"
"""The client's own bound. It is never trusted; one below the gateway's makes the gateway have the input counted."""
MIN_OUTPUT = "X-Earmark-Min-Output"
"""How far the output limit may be lowered to fit the money."""

REASON = "X-Earmark-Reason"
HOLD = "X-Earmark-Hold"
COST = "X-Earmark-Cost"
RUN_REMAINING = "X-Earmark-Run-Remaining"
TENANT_REMAINING = "X-Earmark-Tenant-Remaining"
