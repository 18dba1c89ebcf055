"""The public APIs: the gRPC service, and one package per HTTP protocol."""
