//! Listening on a port, and accepting TLS connections.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures::{
    Stream, StreamExt, future,
    stream::{self, BoxStream},
};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::newest_first::newest_first;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// After a restart a whole fleet connects at once. A connection that finds the queue full is put off for seconds, and it
/// may be an operator's halt. The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 16_384;
/// An error such as running out of file descriptors would otherwise make the accept loop spin.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Binds a port. `[::]` means every address, also on a machine that has no IPv6.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let is_every_address = address.is_ipv6() && address.ip().is_unspecified();
    match bind(address) {
        Err(error) if is_every_address && error.kind() != io::ErrorKind::AddrInUse => {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        result => result,
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv6() { TcpSocket::new_v6()? } else { TcpSocket::new_v4()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Yields each connection whose handshake succeeds. A slow handshake holds up no other, and a failed one is left for
/// the peer to report.
pub fn accept_tls(listener: TcpListener, acceptor: TlsAcceptor) -> impl Stream<Item = TlsStream<TcpStream>> {
    let connections = stream::unfold(listener, async |listener| Some((accept(&listener).await, listener)));
    let start_handshake = move |connection: TcpStream| {
        // The connection also works with Nagle's algorithm, only more slowly.
        let _ = connection.set_nodelay(true);
        tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(connection))
    };
    let outcomes = newest_first(connections.boxed(), start_handshake);
    outcomes.filter_map(|outcome| future::ready(outcome.ok().and_then(Result::ok)))
}

/// Gives axum the connections whose handshake has succeeded.
pub struct TlsListener {
    connections: BoxStream<'static, TlsStream<TcpStream>>,
    address: Result<SocketAddr, io::ErrorKind>,
}

impl TlsListener {
    pub fn new(listener: TcpListener, acceptor: TlsAcceptor) -> Self {
        let address = listener.local_addr().map_err(|error| error.kind());
        Self { connections: accept_tls(listener, acceptor).boxed(), address }
    }
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let Some(connection) = self.connections.next().await else { return future::pending().await };
            // A connection that has lost its peer is of no use.
            if let Ok(peer) = connection.get_ref().0.peer_addr() {
                return (connection, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address?)
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((connection, _peer)) => return connection,
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}
