"""One JSON object a line, for our own logs and our dependencies'."""

import logging
import sys
from typing import TextIO

import structlog


def log_as_json(service: str, stream: TextIO = sys.stderr) -> None:
    stamps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        lambda _logger, _method, line: {"service": service, **line},
    ]
    structlog.configure(
        processors=[*stamps, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    handler = logging.StreamHandler(stream)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=stamps,
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,
                structlog.processors.JSONRenderer(),
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("swe_events").setLevel(logging.INFO)
    # A broker that is absent at the start gets one line of our own.
    logging.getLogger("aiokafka").addFilter(lambda record: not str(record.msg).startswith('Unable connect to "'))
    logging.captureWarnings(True)


def silence_logs() -> None:
    """For commands whose output is their report."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)
