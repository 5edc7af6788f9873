"""What `maskdecode serve` adds to vLLM's server. A request meets these modules in this order.

middleware  starts the rest with the server, and stands between a request's bodies and vLLM
wire        carries what vLLM's request types would refuse or drop, and marks the changes in a `history`
admission   renders the prompt, and refuses what cannot be masked; `probes` has told it how vLLM renders
fields      turns a stock request's fields, with its `tools`, into the processor's arguments
workers     compiles off the event loop, and talks to `worker`, which runs beside the batch
generation  stands for the engine, and makes the requests that a turn's `attempts` need
relay       says what of an attempt may be sent to the client, and when
parser      hands that to vLLM, which writes the response
responder   adds the `report` and pings to it; `metrics` has the operator's share

`draft_method` and `speculator` are for `--draft-tokens`.
"""
