//! The ways in which a login through the provider fails.

use tonic::Status;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It may pass.
    #[error("the identity provider does not answer: {0}")]
    Unreachable(String),
    /// An operator must mend the settings or the provider.
    #[error("the identity provider cannot be used: {0}")]
    Unusable(String),
    /// With OAuth's code for the error. Its description is left out, since that may repeat a secret.
    #[error("the identity provider answered `{0}`")]
    Refused(String),
    /// The ID token is not valid, or names nobody who may log in.
    #[error("the login is refused: {0}")]
    Denied(String),
}

/// No code is one that clients retry: another controller would do no better, and a grant is good only once.
impl From<Failure> for Status {
    fn from(failure: Failure) -> Status {
        let message = rackem_text::excerpt(&rackem_text::printable(&failure.to_string()), 500);
        tracing::warn!("OpenID Connect: {message}");
        match failure {
            Failure::Unreachable(_) | Failure::Unusable(_) => Status::failed_precondition(message),
            Failure::Refused(_) | Failure::Denied(_) => Status::permission_denied(message),
        }
    }
}
