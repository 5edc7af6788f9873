"""What `maskdecode serve` adds to vLLM's server. A request meets these modules in this order.

middleware  carries what vLLM's request types would refuse or drop; starts the rest with the server
admission   renders the prompt, compiles off the event loop, and refuses what cannot be masked
fields      turns a stock request's fields into the processor's arguments
worker      compiles a slow catalog beside the running batch
parser      stands in vLLM's place for parsers, and hands the tokens to `relay`
relay       says what of a turn may be sent to the client, and when
"""
