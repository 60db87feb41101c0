//! Where the servers of all of an attempt's steps meet.

mod meeting;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use rackem_proto::node::mpi_message::Message;
use rackem_proto::node::{MpiJoin, MpiMessage};
use rackem_supervisor::frames;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use self::meeting::Meeting;

/// For a caller to show the secret.
const PATIENCE: Duration = Duration::from_secs(60);

/// By the name of each world.
type Meetings = RefCell<BTreeMap<String, Meeting>>;

pub async fn run(listener: TcpListener, secret: Vec<u8>) -> Infallible {
    let shared = Rc::new((secret, Meetings::default()));
    loop {
        let socket = crate::accept(&listener).await;
        let shared = shared.clone();
        tokio::task::spawn_local(async move { attend(socket, &shared.0, &shared.1).await });
    }
}

async fn admit(socket: &mut TcpStream, secret: &[u8]) -> Option<MpiJoin> {
    let mut shown = vec![0; secret.len()];
    socket.read_exact(&mut shown).await.ok()?;
    // In the same time wherever they differ.
    let differences = shown.iter().zip(secret).fold(0, |all, (a, b)| all | (a ^ b));
    if differences != 0 {
        return None;
    }
    match frames::receive::<MpiMessage>(socket).await?.message? {
        Message::Join(join) => Some(join),
        _ => None,
    }
}

async fn attend(mut socket: TcpStream, secret: &[u8], meetings: &Meetings) -> Option<()> {
    let MpiJoin { world, place, nodes } = timeout(PATIENCE, admit(&mut socket, secret)).await.ok()??;
    socket.set_nodelay(true).ok()?;
    let ((mut reader, mut writer), (seat, mut outgoing)) = (socket.into_split(), mpsc::unbounded_channel());
    meetings.borrow_mut().entry(world.clone()).or_insert_with(|| Meeting::new(nodes)).join(place, seat);
    let send = async {
        while let Some(message) = outgoing.recv().await
            && frames::send(&mut writer, &*message).await.is_ok()
        {}
        // What it has sent is still read.
        std::future::pending().await
    };
    let receive = async {
        while let Some(MpiMessage { message: Some(message) }) = frames::receive(&mut reader).await {
            meetings.borrow_mut().entry(world.clone()).and_modify(|meeting| meeting.take(place, message));
        }
    };
    tokio::select! {
        () = send => {}
        () = receive => {}
    }
    let mut meetings = meetings.borrow_mut();
    let meeting = meetings.get_mut(&world)?;
    meeting.leave(place);
    if meeting.is_over() {
        meetings.remove(&world);
    }
    Some(())
}
