"""The HTTP server.

`run.py` starts it and `app.py` has the routes. `api` reads each API's requests and writes its
responses, `transport` carries them, and `service.py` hands the work to the runtime.
"""
