//! Nebius' gRPC service, with protobuf written here byte by byte, and its token exchange.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes};
use axum::response::Response;
use http::{HeaderMap, HeaderName, StatusCode};
use hyper::body::Frame;
use serde_json::json;
use tonic::Status;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use super::identity::metadata;
use super::signatures::{KEY, claims};
use super::stand_in::*;

pub const NEBIUS: Vendor = Vendor {
    name: "nebius",
    answer,
    addresses: &["tokenUrl", "imdsUrl"],
    credentials: || json!({"serviceAccountId": "me", "publicKeyId": "key-1", "privateKey": KEY, "projectId": "lab"}),
};

/// Serves `routes` over HTTP/2 until the test ends.
pub fn serve(routes: axum::Router, identity: Option<Identity>) -> SocketAddr {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap().with_nodelay(Some(true));
    let (address, mut server) = (incoming.local_addr().unwrap(), Server::builder());
    if let Some(identity) = identity {
        server = server.tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
    }
    tokio::spawn(server.add_routes(routes.into()).serve_with_incoming(incoming));
    address
}

/// A field with a length, which here is always under 128.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let key = if number < 16 { vec![number << 3 | 2] } else { vec![number << 3 | 0x82, number >> 4] };
    [&key, &[content.as_ref().len() as u8][..], content.as_ref()].concat()
}

fn framed(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

struct Frames(std::array::IntoIter<Frame<Bytes>, 2>);

impl hyper::body::Body for Frames {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(self.0.next().map(Ok))
    }
}

fn answer(call: &Call) -> Reply {
    match call.line() {
        ("POST", "/nebius.compute.v1.InstanceService/List") => list(call).or_else(|failure| match failure.status() {
            StatusCode::UNAUTHORIZED => Ok(Status::unauthenticated(call.header("authorization")).into_http()),
            StatusCode::TOO_MANY_REQUESTS => Ok(Status::resource_exhausted("slow down").into_http()),
            _ => Err(failure),
        }),
        ("POST", "/") => {
            call.require_values(&[
                ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
                ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
                ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
            ])?;
            let claims = claims(&call.value("subject_token").unwrap_or_default(), "key-1").unwrap_or_default();
            call.require(claims["iss"] == "me" && claims["sub"] == "me")?;
            reply(json!({"access_token": TOKEN, "expires_in": 43_200}))
        }
        _ => metadata(
            call,
            &[("v1/instance-data/parent_id", "lab".into()), ("v1/iam/sa/token/access_token", TOKEN.into())],
        ),
    }
}

fn list(call: &Call) -> Reply {
    call.require_bearer(TOKEN)?;
    call.require(call.header("content-type") == "application/grpc")?;
    let page_size_200 = vec![2 << 3, 0xc8, 1];
    let rest =
        call.body[5..].strip_prefix(&[field(1, "lab"), page_size_200].concat()[..]).ok_or_else(|| call.refusal())?;
    let token = rest.get(2..).map(|token| String::from_utf8_lossy(token).into_owned());
    call.require(token.as_ref().is_none_or(|token| rest == field(3, token)))?;
    let (trays, next) = call.page(token)?;
    let instance = |(node, rack): Tray| {
        let metadata = [field(1, id(node)), field(2, "lab"), field(3, node)].concat();
        let path = Vec::from_iter(root_first(rack).iter().flat_map(|switch| field(1, switch)));
        field(1, [field(1, metadata), field(2, field(21, domain(rack))), field(3, field(10, path))].concat())
    };
    let without_fabric = field(1, field(1, field(1, "login")));
    let items = Vec::from_iter(trays.into_iter().flat_map(instance));
    let message = framed(&[items, without_fabric, field(2, next.unwrap_or_default())].concat());
    let trailers = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), 0.into())]);
    Ok(Response::new(Body::new(Frames([Frame::data(message), Frame::trailers(trailers)].into_iter()))))
}

#[tokio::test]
async fn the_token_and_the_project_may_come_from_the_instance_or_the_environment() {
    let cloud = StandIn::start(&NEBIUS).await.with_credentials(json!({}));
    assert_eq!(assert_site(cloud.discover_of(&[]).await)[5].node, "n6");
    let cloud = cloud.with_variable("IAM_TOKEN", "hush-stale");
    assert_refused(cloud.discover().await, 502, "Unauthenticated: Bearer [hidden]");
}

#[tokio::test]
async fn every_project_is_listed() {
    let cloud = StandIn::start(&NEBIUS).await.with(json!({"projectId": "lab, other"}));
    assert_refused(cloud.discover().await, 502, "project other: ");
    assert_eq!(cloud.pages_asked(), 2);
}

#[tokio::test]
async fn a_key_that_is_refused_or_incomplete_is_explained() {
    let mut cloud = StandIn::start(&NEBIUS).await;
    cloud.credentials["publicKeyId"] = "other".into();
    assert_refused(cloud.discover().await, 502, "401 Unauthorized: invalid_grant");
    cloud.credentials["publicKeyId"].take();
    assert_refused(cloud.discover().await, 400, "no publicKeyId");
    assert_refused(cloud.with_credentials(json!({"token": TOKEN})).discover().await, 400, "no serviceAccountId");
}

#[tokio::test]
async fn over_tls_only_the_configured_authority_is_trusted() {
    let cloud = StandIn::start(&NEBIUS).await;
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let address =
        serve(cloud.routes.clone(), Some(Identity::from_pem(own.cert.pem(), own.signing_key.serialize_pem())));
    let cloud = cloud.with(json!({"endpoint": format!("https://{address}")}));
    assert_refused(cloud.discover().await, 502, "invalid peer certificate");
    cloud.file("ca.pem", &own.cert.pem());
    cloud.file("empty.pem", "");
    let cloud = cloud.with(json!({"caCert": "ca.pem"}));
    assert_site(cloud.discover().await);
    assert_refused(cloud.with(json!({"caCert": "empty.pem"})).discover().await, 400, "empty.pem has no certificate");
}
