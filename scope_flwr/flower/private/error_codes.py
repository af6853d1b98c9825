"""The codes of the error replies that Flower sends in a node's place."""

from flwr.common.constant import ErrorCode

APP_FAILED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
# With any of these, the request or its reply went missing, so asking again may help.
LOST_CODES = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.CLIENT_APP_CRASHED,
)
