use http::StatusCode;
use http_body_util::StreamBody;
use shipshape_proto::v1::Described;
use tonic::{Code, Streaming, codec::EncodeBody};
use tonic_prost::{ProstDecoder, ProstEncoder};

use super::*;

fn message(bytes: usize) -> Described {
    Described { json: "x".repeat(bytes), ..Described::default() }
}

async fn encoded_by_tonic(messages: Vec<Described>) -> Bytes {
    let body = EncodeBody::new_client(ProstEncoder::default(), stream::iter(messages).map(Ok), None, None);
    body.collect().await.unwrap().to_bytes()
}

fn requests_in_frames(bytes: &[u8], frame_bytes: usize) -> Requests<Described> {
    let frames = bytes.chunks(frame_bytes).map(|chunk| Ok::<_, Status>(Frame::data(Bytes::copy_from_slice(chunk))));
    Requests::new(Body::new(StreamBody::new(stream::iter(Vec::from_iter(frames)))))
}

fn decoded_by_tonic(messages: Vec<Result<Described, Status>>) -> Streaming<Described> {
    let body = respond(stream::iter(messages)).into_body();
    Streaming::new_response(ProstDecoder::default(), body, StatusCode::OK, None, None)
}

#[tokio::test]
async fn requests_are_read_however_they_are_cut_and_leave_no_buffer() {
    let messages = vec![message(3), message(0), message(50_000), message(1)];
    let bytes = encoded_by_tonic(messages.clone()).await;
    for frame_bytes in [1, 7, FRAME_BYTES, bytes.len()] {
        let mut requests = requests_in_frames(&bytes, frame_bytes);
        for message in &messages {
            assert_eq!(requests.next().await.unwrap().as_ref(), Some(message));
        }
        assert!(!requests.unread.try_reclaim(1), "the buffer is kept");
        assert_eq!(requests.next().await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_cause() {
    let cases: [(&[u8], &str); 4] = [
        (&[0, 1, 0, 0, 1], "the limit is 16777216"),
        (&[1, 0, 0, 0, 0], "compressed"),
        (&[0, 0, 0, 0, 2, 10], "in the middle of a message"),
        (&[0, 0, 0, 0, 1, 0xff], "failed to decode"),
    ];
    for (bytes, cause) in cases {
        let status = requests_in_frames(bytes, FRAME_BYTES).next().await.unwrap_err();
        assert!(status.message().contains(cause), "{status}");
    }
}

#[tokio::test]
async fn responses_arrive_in_order_and_the_first_error_ends_them() {
    let fenced = Err(Status::aborted("fenced"));
    let mut responses = decoded_by_tonic(vec![Ok(message(50_000)), Ok(message(0)), fenced, Ok(message(1))]);
    assert_eq!(responses.message().await.unwrap(), Some(message(50_000)));
    assert_eq!(responses.message().await.unwrap(), Some(message(0)));
    let status = responses.message().await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Aborted, "fenced"));

    assert_eq!(decoded_by_tonic(vec![]).message().await.unwrap(), None);
}
