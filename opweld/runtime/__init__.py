"""Run declared ops: check, dispatch, compile, launch and differentiate. It names no op."""
