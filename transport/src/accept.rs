//! Listening on a port, and accepting TLS connections.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures::{Stream, StreamExt, future, stream};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_HANDSHAKES: usize = 4096;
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
    connections
        .map(start_handshake)
        .buffer_unordered(MAX_CONCURRENT_HANDSHAKES)
        .filter_map(|outcome| future::ready(outcome.ok().and_then(Result::ok)))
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
