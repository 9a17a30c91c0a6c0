"""A sample client: `python -m sideloop_apps.services.grpc_client "PROMPT" [ADDRESS]`."""

from __future__ import annotations

import argparse
import sys

import grpc

# Compiled on import, from a path under sys.path, so there is no generated code to keep in step with protobuf.
messages, services = grpc.protos_and_services("sideloop_apps/services/generation.proto")


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream a reply from `sideloop grpc`.")
    parser.add_argument("prompt")
    parser.add_argument("address", nargs="?", default="127.0.0.1:50051")
    arguments = parser.parse_args()
    with grpc.insecure_channel(arguments.address) as channel:
        try:
            for reply in services.GenerationStub(channel).Stream(messages.GenerateRequest(prompt=arguments.prompt)):
                print(reply.text, end="", flush=True)
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")
    print()


if __name__ == "__main__":
    main()
