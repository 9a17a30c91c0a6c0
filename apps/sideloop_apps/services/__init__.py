"""Small services to run or to copy: Flask, FastAPI and synchronous gRPC."""
