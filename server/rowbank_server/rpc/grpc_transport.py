"""Carrying calls between gRPC and the service."""

import asyncio
import functools
from typing import Any

import grpc

from rowbank_proto import errors
from rowbank_proto.calls import CALLS
from rowbank_proto.network import SERVICE, TICKET_KEY

from .service import Service


def grpc_handler(service: Service, port: int) -> grpc.GenericRpcHandler:
    access = service.access

    async def authorization(context: Any) -> str | None:
        metadata = dict(context.invocation_metadata() or ())
        if not access.ticket:
            return metadata.get("authorization")
        if not access.has_ticket(metadata.get(TICKET_KEY, "")):
            await asyncio.to_thread(access.check_user, context.peer(), port)
        return f"Bearer {access.ticket}"

    async def carry(method: str, data: bytes, context: Any) -> bytes:
        try:
            return await service.serve(method, data, await authorization(context))
        except errors.Error as error:
            context.set_code(grpc.StatusCode[error.status])
            context.set_details(str(error)[:2000])
            name, progress = type(error).__name__, str(error.progress)
            context.set_trailing_metadata(
                ((errors.CLASS_KEY, name), (errors.PROGRESS_KEY, progress))
            )
        except Exception as error:
            context.set_code(grpc.StatusCode.INTERNAL)
            context.set_details(f"{method} failed inside the server: {error!r}"[:2000])
        return b""

    wrap: Any = grpc.unary_unary_rpc_method_handler
    methods = {name: wrap(functools.partial(carry, name)) for name in CALLS}
    return grpc.method_handlers_generic_handler(SERVICE, methods)
