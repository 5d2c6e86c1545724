"""The console: static pages that use the same HTTP API and websocket as any client."""
