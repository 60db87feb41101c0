//! The ways in which a call can fail.

use tonic::Code;

/// Why a call failed, in the kinds that a caller must treat differently.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The client file, or something else on this side, is wrong. Nothing was sent.
    #[error("{0}")]
    Setup(String),
    /// The cluster said no, and nothing changed.
    #[error("{message}")]
    Refused {
        /// The gRPC status.
        code: Code,
        /// The cause, for people.
        message: String,
    },
    /// A change may or may not have taken effect. Repeat it with [`crate::Client::with_request_id`].
    #[error("the outcome is unknown ({cause}); retry with the request id {request_id}")]
    OutcomeUnknown {
        /// The id that every try carried.
        request_id: String,
        /// What happened to the last try.
        cause: String,
    },
    /// No controller answered a read in time.
    #[error("no controller could answer: {0}")]
    Unavailable(String),
}

impl Error {
    /// Without an answer, this try of a change or an earlier one may have taken effect.
    pub(crate) fn of_change(self, request_id: String) -> Error {
        match self {
            Error::Unavailable(cause) => Error::OutcomeUnknown { request_id, cause },
            other => other,
        }
    }
}
