"""Files, the cache, progress, worker processes, Ray and ranks. Nothing here knows Pong."""
