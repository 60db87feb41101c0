//! What all ports share: TLS, serving HTTPS, and the health probes.

pub mod connection;
pub mod https;
pub mod probe;
pub mod tls;
