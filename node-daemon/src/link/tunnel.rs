//! Joins a call from the leader to an attempt's supervisor. The daemon only passes the messages on.

use std::sync::Arc;

use rackem_proto::MAX_MESSAGE_BYTES;
use rackem_proto::node::from_supervisor::Message;
use rackem_proto::node::node_link_client::NodeLinkClient;
use rackem_proto::node::{FromSupervisor, TunnelWanted};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use crate::host::Host;
use rackem_supervisor::frames;

/// On any failure it just ends, and the leader asks again.
pub async fn run(host: Arc<Host>, channel: Channel, wanted: TunnelWanted) -> Option<()> {
    let socket = host.attempt(wanted.id.into()).connect_for_steps().await.ok()?;
    let (to_leader, stream) = mpsc::channel(2);
    let own = [Message::Ticket(wanted.ticket)].into_iter().chain(socket.is_none().then_some(Message::Gone(true)));
    own.for_each(|message| _ = to_leader.try_send(FromSupervisor { message: Some(message) }));
    let mut client = NodeLinkClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut from_leader = client.tunnel(ReceiverStream::new(stream)).await.ok()?.into_inner();

    let (mut reader, mut writer) = socket.map(|socket| socket.into_split()).unzip();
    let up = async move {
        while let Some(reader) = &mut reader
            && let Some(message) = frames::receive(reader).await
            && to_leader.send(message).await.is_ok()
        {}
        // The leader hangs up once it has read all of that.
        drop(to_leader);
        std::future::pending().await
    };
    let down = async {
        while let Ok(Some(message)) = from_leader.message().await {
            if let Some(writer) = &mut writer {
                let _ = frames::send(writer, &message).await;
            }
        }
    };
    tokio::select! {
        () = up => None,
        () = down => Some(()),
    }
}
