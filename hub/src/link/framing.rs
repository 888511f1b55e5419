//! gRPC's framing, for the streams that agents keep open.
//!
//! tonic keeps two buffers for each stream, and each stays as large as the largest message that has passed through it.
//! An agent's largest messages come when it connects, and its streams then stay open for weeks. Here, a stream that is
//! between messages has no buffer.

#[cfg(test)]
mod tests;

use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::BodyExt;
use prost::{
    Message,
    bytes::{Buf, BufMut, Bytes, BytesMut},
};
use shipshape_transport::LARGEST_MESSAGE;
use tonic::{Status, body::Body};

/// Before each message come a byte that says whether it is compressed, and four with its length.
const PREFIX_BYTES: usize = 1 + 4;
const UNCOMPRESSED: u8 = 0;
/// Messages that are ready together are sent together, until they fill an HTTP/2 frame.
const FRAME_BYTES: usize = 16 << 10;

/// The messages that an agent sends on one stream.
pub struct Requests<Request> {
    body: Body,
    unread: BytesMut,
    message: PhantomData<fn() -> Request>,
}

impl<Request: Message + Default> Requests<Request> {
    pub fn new(body: Body) -> Self {
        Self { body, unread: BytesMut::new(), message: PhantomData }
    }

    /// Returns `None` once the agent has closed the stream. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<Request>, Status> {
        loop {
            if let Some(request) = self.take_message()? {
                return Ok(Some(request));
            }
            match self.body.frame().await.transpose()? {
                Some(frame) => self.unread.put(frame.into_data().unwrap_or_default()),
                None if self.unread.is_empty() => return Ok(None),
                None => return Err(Status::internal("the stream ended in the middle of a message")),
            }
        }
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Request, Status>> {
        stream::try_unfold(self, |mut requests| async move {
            let request = requests.next().await?;
            Ok(request.map(|request| (request, requests)))
        })
    }

    /// Returns `None` if the next message has yet to arrive in full.
    fn take_message(&mut self) -> Result<Option<Request>, Status> {
        let Some((mut prefix, rest)) = self.unread.split_at_checked(PREFIX_BYTES) else { return Ok(None) };
        if prefix.get_u8() != UNCOMPRESSED {
            return Err(Status::unimplemented("the hub takes no compressed messages"));
        }
        let length = prefix.get_u32() as usize;
        if length > LARGEST_MESSAGE {
            let message = format!("a message has {length} bytes, and the limit is {LARGEST_MESSAGE}");
            return Err(Status::out_of_range(message));
        }
        let Some(encoded) = rest.get(..length) else { return Ok(None) };
        let request = Request::decode(encoded).map_err(|error| Status::internal(error.to_string()))?;
        self.unread.advance(PREFIX_BYTES + length);
        if self.unread.is_empty() {
            self.unread = BytesMut::new();
        }
        Ok(Some(request))
    }
}

/// The answer to a streaming call. The first error ends the stream, as its status.
pub fn respond<Response: Message + 'static>(
    messages: impl Stream<Item = Result<Response, Status>> + Send + 'static,
) -> http::Response<Body> {
    let body = Responses { messages: Some(messages.boxed()), ending: None };
    let mut response = http::Response::new(Body::new(body));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

struct Responses<Response> {
    /// This is `None` once the stream has ended.
    messages: Option<BoxStream<'static, Result<Response, Status>>>,
    /// The status that has yet to be sent.
    ending: Option<Status>,
}

impl<Response: Message> http_body::Body for Responses<Response> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let mut data = vec![];
        while data.len() < FRAME_BYTES
            && let Some(messages) = &mut self.messages
        {
            match messages.poll_next_unpin(context) {
                Poll::Pending if data.is_empty() => return Poll::Pending,
                Poll::Pending => break,
                Poll::Ready(Some(Ok(message))) => append(&message, &mut data)?,
                Poll::Ready(Some(Err(status))) => self.end(status),
                Poll::Ready(None) => self.end(Status::ok("")),
            }
        }
        if data.is_empty() {
            return Poll::Ready(self.ending.take().map(trailers));
        }
        Poll::Ready(Some(Ok(Frame::data(data.into()))))
    }
}

impl<Response> Responses<Response> {
    fn end(&mut self, status: Status) {
        self.messages = None;
        self.ending = Some(status);
    }
}

fn append(message: &impl Message, data: &mut Vec<u8>) -> Result<(), Status> {
    let length = message.encoded_len();
    data.reserve(PREFIX_BYTES + length);
    data.put_u8(UNCOMPRESSED);
    data.put_u32(u32::try_from(length).map_err(|_| Status::internal("a message is too large for gRPC"))?);
    message.encode(data).map_err(|error| Status::internal(error.to_string()))
}

fn trailers(status: Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}
