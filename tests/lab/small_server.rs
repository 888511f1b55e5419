//! An HTTP/1.1 server on loopback, for what the lab only imitates.

use std::{
    io::{BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use anyhow::Result;
use rcgen::{CertifiedKey, KeyPair};
use reqwest::Url;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::request_head::RequestHead;

pub(crate) struct Request {
    pub head: RequestHead,
    pub method: String,
    /// The path and the query, as they were sent.
    pub target: String,
    pub body: String,
}

impl Request {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    /// The parameters in the URL, followed by those in the form.
    pub fn parameters(&self) -> Vec<(String, String)> {
        let query = self.target.split_once('?').map_or("", |(_, query)| query);
        let url = Url::parse(&format!("http://localhost/?{query}&{}", self.body));
        url.map(|url| url.query_pairs().into_owned().collect()).unwrap_or_default()
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        self.parameters().into_iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }
}

/// A status and a body.
pub(crate) type Response = (u16, String);

/// Serves until the process ends, with TLS if it has an `identity`. Returns the port.
pub(crate) fn serve(
    identity: Option<CertifiedKey<KeyPair>>,
    answer: impl Fn(&Request) -> Result<Response> + Send + Sync + 'static,
) -> Result<u16> {
    let tls = identity.map(tls_config).transpose()?;
    listen(move |mut stream| {
        let Some(tls) = &tls else { return exchange(&mut stream, "close", &answer) };
        let mut stream = StreamOwned::new(ServerConnection::new(tls.clone())?, stream);
        exchange(&mut stream, "close", &answer)?;
        stream.conn.send_close_notify();
        Ok(stream.flush()?)
    })
}

/// Like [`serve`], but each connection stays open until its client closes it.
pub(crate) fn serve_with_keep_alive(
    tls: Arc<ServerConfig>,
    answer: impl Fn(&Request) -> Result<Response> + Send + Sync + 'static,
) -> Result<u16> {
    listen(move |stream| {
        stream.set_nodelay(true)?;
        let mut stream = StreamOwned::new(ServerConnection::new(tls.clone())?, stream);
        loop {
            exchange(&mut stream, "keep-alive", &answer)?;
        }
    })
}

/// Gives each connection a thread, and returns the port.
fn listen(converse: impl Fn(TcpStream) -> Result<()> + Send + Sync + 'static) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let converse = Arc::new(converse);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let converse = converse.clone();
            thread::spawn(move || converse(stream));
        }
    });
    Ok(port)
}

pub(crate) fn tls_config(identity: CertifiedKey<KeyPair>) -> Result<Arc<ServerConfig>> {
    let config = ServerConfig::builder_with_provider(shipshape_transport::crypto().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.into()], identity.signing_key.into())?;
    Ok(Arc::new(config))
}

/// `connection` is the value of the response's header of that name.
fn exchange(
    stream: &mut (impl Read + Write),
    connection: &str,
    answer: &impl Fn(&Request) -> Result<Response>,
) -> Result<()> {
    let mut reader = BufReader::new(&mut *stream);
    let head = RequestHead::read(&mut reader);
    let (method, target) = head.method_and_path()?;
    let mut body = String::new();
    reader.take(head.header("content-length").unwrap_or("0").parse()?).read_to_string(&mut body)?;
    let request = Request { method: method.into(), target: target.into(), head, body };
    let (status, body) = answer(&request).unwrap_or_else(|error| (500, format!("{error:#}")));
    let headers =
        format!("content-type: application/json\r\ncontent-length: {}\r\nconnection: {connection}", body.len());
    stream.write_all(format!("HTTP/1.1 {status} \r\n{headers}\r\n\r\n{body}").as_bytes())?;
    Ok(stream.flush()?)
}
