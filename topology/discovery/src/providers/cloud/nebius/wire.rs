//! The few fields of `nebius.compute.v1` that we use.

#[derive(Clone, prost::Message)]
pub struct ListRequest {
    #[prost(string, tag = "1")]
    pub parent_id: String,
    #[prost(int64, tag = "2")]
    pub page_size: i64,
    #[prost(string, tag = "3")]
    pub page_token: String,
}

#[derive(prost::Message)]
pub struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Instance>,
    #[prost(string, tag = "2")]
    pub next_page_token: String,
}

#[derive(prost::Message)]
pub struct Instance {
    #[prost(message, required, tag = "1")]
    pub metadata: Metadata,
    #[prost(message, required, tag = "2")]
    pub spec: Spec,
    #[prost(message, required, tag = "3")]
    pub status: Status,
}

#[derive(prost::Message)]
pub struct Metadata {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "3")]
    pub name: String,
}

#[derive(prost::Message)]
pub struct Spec {
    #[prost(string, tag = "21")]
    pub nvl_instance_group_id: String,
}

#[derive(prost::Message)]
pub struct Status {
    #[prost(message, required, tag = "10")]
    pub infiniband_topology_path: Path,
}

#[derive(prost::Message)]
pub struct Path {
    /// Root first.
    #[prost(string, repeated, tag = "1")]
    pub path: Vec<String>,
}
