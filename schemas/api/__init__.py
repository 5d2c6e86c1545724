"""What clients send: the request bodies of the three APIs, and websocket messages."""
