"""Carrying calls between gRPC and the service."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from rowbank_proto import errors
from rowbank_proto.calls import CALLS, PAIR_CALLS
from rowbank_proto.network import PAIR_SERVICE, SERVICE, TICKET_KEY

from .service import Service


def grpc_handlers(service: Service, port: int) -> list[grpc.GenericRpcHandler]:
    access, feeding = service.access, ThreadPoolExecutor(4, "feed")

    async def serve_peer(method: str, data: bytes, authorization: str | None) -> bytes:
        member = service.member_for_peer(authorization)
        if method == "Status":  # Answered here, so that nothing that is slow looks dead.
            return member.answer(method, data)
        return await asyncio.wrap_future(feeding.submit(member.answer, method, data))

    async def authorization(context: Any) -> str | None:
        metadata = dict(context.invocation_metadata() or ())
        if not access.ticket:
            return metadata.get("authorization")
        if not access.has_ticket(metadata.get(TICKET_KEY, "")):
            await asyncio.to_thread(access.check_user, context.peer(), port)
        return f"Bearer {access.ticket}"

    async def carry(method: str, data: bytes, context: Any) -> bytes:
        try:
            serve = serve_peer if method in PAIR_CALLS else service.serve
            return await serve(method, data, await authorization(context))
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
    services = {SERVICE: CALLS, PAIR_SERVICE: PAIR_CALLS if service.member else ()}
    return [
        grpc.method_handlers_generic_handler(
            name, {call: wrap(functools.partial(carry, call)) for call in calls}
        )
        for name, calls in services.items()
    ]
