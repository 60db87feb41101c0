//! What the Kubernetes providers and engines share: the client, the objects that it reads, and the rules for names.

pub mod names;
