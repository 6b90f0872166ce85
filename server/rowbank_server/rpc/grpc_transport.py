"""Carrying calls between gRPC and the service."""

import functools
from typing import Any

import grpc

from rowbank_proto import errors
from rowbank_proto.calls import CALLS
from rowbank_proto.network import SERVICE

from .service import Service


def grpc_handler(service: Service) -> grpc.GenericRpcHandler:
    async def carry(method: str, data: bytes, context: Any) -> bytes:
        authorization = dict(context.invocation_metadata() or ()).get("authorization")
        try:
            return await service.serve(method, data, authorization)
        except errors.Error as error:
            context.set_code(grpc.StatusCode[error.status])
            context.set_details(str(error)[:2000])
            context.set_trailing_metadata(((errors.METADATA_KEY, type(error).__name__),))
        except Exception as error:
            context.set_code(grpc.StatusCode.INTERNAL)
            context.set_details(f"{method} failed inside the server: {error!r}"[:2000])
        return b""

    wrap: Any = grpc.unary_unary_rpc_method_handler
    methods = {name: wrap(functools.partial(carry, name)) for name in CALLS}
    return grpc.method_handlers_generic_handler(SERVICE, methods)
