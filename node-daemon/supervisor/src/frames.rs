//! Messages on the sockets between a node's processes: a length, then protobuf.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

fn encode(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_be_bytes()[..], &message.encode_to_vec()].concat()
}

fn buffer(length: [u8; 4]) -> Option<Vec<u8>> {
    let length = u32::from_be_bytes(length) as usize;
    (length <= rackem_proto::MAX_MESSAGE_BYTES).then(|| vec![0; length])
}

pub fn into_async(stream: std::os::unix::net::UnixStream) -> io::Result<tokio::net::UnixStream> {
    stream.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(stream)
}

pub async fn send(socket: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    socket.write_all(&encode(message)).await
}

/// `None` once the other end has gone. Not safe to cancel.
pub async fn receive<M: Message + Default>(socket: &mut (impl AsyncRead + Unpin)) -> Option<M> {
    let mut bytes = buffer(socket.read_u32().await.ok()?.to_be_bytes())?;
    socket.read_exact(&mut bytes).await.ok()?;
    M::decode(&bytes[..]).ok()
}

pub fn send_blocking(socket: &mut impl Write, message: &impl Message) -> io::Result<()> {
    socket.write_all(&encode(message))
}

pub fn receive_blocking<M: Message + Default>(socket: &mut impl Read) -> Option<M> {
    let mut length = [0; 4];
    socket.read_exact(&mut length).ok()?;
    let mut bytes = buffer(length)?;
    socket.read_exact(&mut bytes).ok()?;
    M::decode(&bytes[..]).ok()
}

/// Takes the socket that the parent passed as standard input, so that no child inherits it.
pub fn take_stdin() -> io::Result<OwnedFd> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    Ok(socket)
}

/// Sends one byte, which carries the file if there is one.
pub fn send_file(socket: impl AsFd, file: Option<BorrowedFd>) -> io::Result<()> {
    let files = Vec::from_iter(file);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&files));
    }
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive_file(socket: impl AsFd) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    }))
}
