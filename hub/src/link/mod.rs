//! The gRPC service for agents.
//!
//! It routes its calls itself, where the clients' service uses generated code, because its streams use [`framing`].

mod advice;
mod advisees;
mod batch;
mod batches;
mod control;
mod deliveries;
mod framing;
mod identity;
mod sessions;
mod shared;
#[cfg(test)]
mod tests;
mod uploads;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};
use prost::Message;
pub use sessions::Sessions;
pub use shared::Link;
use shipshape_proto::v1::{agent_service_server::AgentServiceServer, *};
use shipshape_transport::{JoinToken, LARGEST_MESSAGE};
use tonic::{Request, Response, Status, body::Body, server::Grpc};
use tonic_prost::ProstCodec;
use tower::service_fn;

use self::{advice::AdviceStream, framing::Requests, identity::Credential};
use crate::{
    limits::{Bounded, Limits},
    pki::{AgentCertificate, AgentKey, Authority, Peer},
};

/// The control streams have these limits to themselves, and the uploads have them again.
const STREAMS: Limits = Limits { at_once: 4096, deadline: Duration::from_secs(30), bytes: usize::MAX };
/// After a restart, the advice streams of a whole fleet wait to be admitted.
const ADVICE: Limits = Limits { at_once: 32_768, deadline: Duration::from_secs(300), bytes: usize::MAX };
/// Anyone may call Enrol, so it cannot be allowed to crowd out the streams.
const CERTIFICATES: Limits = Limits { at_once: 64, deadline: Duration::from_secs(15), bytes: 64 << 10 };

type Reply<T> = Result<Response<T>, Status>;
type HttpReply = Result<http::Response<Body>, Status>;

#[derive(Clone)]
pub struct AgentApi {
    pub link: Arc<Link>,
    pub authority: Arc<Authority>,
}

/// The API behind its limits.
pub type Stack = Bounded<AgentServiceServer<AgentApi>>;

impl AgentApi {
    pub fn into_stack(self) -> Stack {
        let server = service_fn(move |request| {
            let reply = self.clone().route(request);
            reply.map(|reply| Ok::<_, Infallible>(reply.unwrap_or_else(Status::into_http)))
        });
        Bounded::new(server.clone(), STREAMS, &["Enrol", "Renew"], CERTIFICATES)
            .with_lane(server.clone(), &["Control"], STREAMS)
            .with_lane(server, &["Advice"], ADVICE)
    }

    fn route(self, request: http::Request<Body>) -> BoxFuture<'static, HttpReply> {
        let path = request.uri().path();
        match path.strip_prefix("/shipshape.v1.AgentService/").unwrap_or_default() {
            "Enrol" => self.unary(request, Self::enrol).boxed(),
            "Renew" => self.unary(request, Self::renew).boxed(),
            "ReportSurvey" => self.unary(request, Self::report_survey).boxed(),
            "Control" => self.control(Request::from_http(request)).boxed(),
            "Records" => self.records(Request::from_http(request)).boxed(),
            "Usage" => self.usage(Request::from_http(request)).boxed(),
            "Advice" => self.advice(Request::from_http(request)).boxed(),
            _ => std::future::ready(Err(Status::unimplemented("the hub has no such method"))).boxed(),
        }
    }

    async fn unary<In, Out, Handling>(
        self,
        request: http::Request<Body>,
        handle: fn(Self, Request<In>) -> Handling,
    ) -> HttpReply
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        Handling: Future<Output = Reply<Out>>,
    {
        let mut grpc = Grpc::new(ProstCodec::<Out, In>::default()).max_decoding_message_size(LARGEST_MESSAGE);
        Ok(grpc.unary(service_fn(move |request| handle(self.clone(), request)), request).await)
    }

    async fn enrol(self, request: Request<EnrolRequest>) -> Reply<EnrolResponse> {
        let EnrolRequest { join_token, csr_pem, cluster_uid, cluster_name } = request.into_inner();
        let token = join_token.parse::<JoinToken>().map_err(|error| Status::invalid_argument(error.to_string()))?;
        let key = identity::agent_key(&csr_pem)?;
        identity::check_cluster_uid(&cluster_uid)?;
        let service = &self.link.control_service;
        let token_hash = token.hash();
        let cluster = match service.enrol_in_fleet(&token_hash, &cluster_name, &cluster_uid, &key.hash()).await? {
            Some(cluster) => cluster,
            None => service.enrol(&token_hash, &cluster_uid, &key.hash()).await?,
        };
        let AgentCertificate { pem: certificate_pem, ca_fingerprint } = self.certify(&cluster, &key)?;
        let lifetime_seconds = self.authority.leaf_lifetime.as_secs();
        tracing::info!(cluster, "a cluster has enrolled");
        Ok(Response::new(EnrolResponse {
            cluster,
            certificate_pem,
            lifetime_seconds,
            ca_fingerprint: ca_fingerprint.into(),
        }))
    }

    async fn renew(self, request: Request<RenewRequest>) -> Reply<RenewResponse> {
        let peer = Credential::from_any_ca(&request, &self.authority)?.peer;
        let key = identity::agent_key(&request.get_ref().csr_pem)?;
        if key.hash() != peer.key {
            return Err(Status::permission_denied("a renewal is for the same key; a new one needs a join token"));
        }
        let cluster = self.link.enrolled(&peer).await?;
        let AgentCertificate { pem: certificate_pem, ca_fingerprint } = self.certify(&cluster.name, &key)?;
        let lifetime_seconds = self.authority.leaf_lifetime.as_secs();
        Ok(Response::new(RenewResponse { certificate_pem, lifetime_seconds, ca_fingerprint: ca_fingerprint.into() }))
    }

    async fn report_survey(self, request: Request<ReportSurveyRequest>) -> Reply<ReportSurveyResponse> {
        let credential = Credential::from_trusted_ca(&request, &self.authority)?;
        uploads::store_survey(&self.link, &credential.peer, request.into_inner()).await?;
        Ok(Response::new(ReportSurveyResponse {}))
    }

    async fn control(self, request: Request<Body>) -> HttpReply {
        let credential = Credential::from_any_ca(&request, &self.authority)?;
        let responses = control::start(self.link, credential, Requests::new(request.into_inner())).await?;
        Ok(framing::respond(responses))
    }

    async fn records(self, request: Request<Body>) -> HttpReply {
        let credential = Credential::from_trusted_ca(&request, &self.authority)?;
        Ok(framing::respond(answer_each(self.link, credential, request.into_inner(), uploads::store_records)))
    }

    async fn usage(self, request: Request<Body>) -> HttpReply {
        let credential = Credential::from_trusted_ca(&request, &self.authority)?;
        let cluster = self.link.enrolled(&credential.peer).await?;
        let greeting = self.link.service.usage_greeting(cluster.id).await?;
        let responses = answer_each(self.link, credential, request.into_inner(), uploads::store_usage);
        Ok(framing::respond(stream::iter([Ok(greeting)]).chain(responses)))
    }

    async fn advice(self, request: Request<Body>) -> HttpReply {
        let credential = Credential::from_trusted_ca(&request, &self.authority)?;
        let requests = Requests::new(request.into_inner());
        let stream = AdviceStream::open(self.link, credential.peer.clone(), requests).await?;
        Ok(framing::respond(stream.into_responses().take_until(credential.lapsed())))
    }

    fn certify(&self, cluster: &str, key: &AgentKey) -> Result<AgentCertificate, Status> {
        self.authority.certify_agent(cluster, key).map_err(|error| Status::internal(error.to_string()))
    }
}

/// Answers each request in turn. The stream ends when the certificate lapses, and at shutdown once the request in hand is
/// answered.
fn answer_each<In: Message + Default, Out, Answering: Future<Output = Result<Out, Status>>>(
    link: Arc<Link>,
    credential: Credential,
    body: Body,
    answer: fn(Arc<Link>, Arc<Peer>, In) -> Answering,
) -> impl Stream<Item = Result<Out, Status>> {
    let peer = credential.peer.clone();
    let requests = Requests::new(body).into_stream();
    let requests = requests.take_until(link.shutdown.clone().cancelled_owned()).take_until(credential.lapsed());
    requests.then(move |request| {
        let link = link.clone();
        let peer = peer.clone();
        // The box keeps a stream that waits small.
        Box::pin(async move { answer(link, peer, request?).await })
    })
}
