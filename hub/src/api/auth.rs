//! The tower layer through which every client call passes: it refuses a call whose token may not use the method, and
//! tells the audit of each refusal, whether it is the table's or the method's own.

use std::{
    error::Error,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use shipshape_transport::trace;
use tonic::{Status, body::Body};
use tower::ServiceExt;
use tracing::Instrument;

use crate::{
    access::{Caller, call_as_each, known_method, needs_credential},
    error::CallError,
    refusal::Refusal,
    service::Service,
};

/// What the audit calls a method that the protocol does not have.
const NO_SUCH_METHOD: &str = "(no such method)";

/// The hash of the token with which a console's session began. Only a call from within the hub can carry it.
#[derive(Clone, Copy)]
pub struct SignedIn(pub [u8; 32]);

/// Marks a call that only checks the credential for another method. If it is refused, the audit names that method.
#[derive(Clone, Copy)]
pub struct Preceding(&'static str);

impl Preceding {
    pub fn method(name: &str) -> Self {
        Self(known_method(name).unwrap_or(NO_SUCH_METHOD))
    }
}

#[derive(Clone)]
pub struct Authenticated<S> {
    pub service: Service,
    pub inner: S,
}

impl<S> tower::Service<http::Request<Body>> for Authenticated<S>
where
    S: tower::Service<http::Request<Body>, Response = http::Response<Body>, Future: Send> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    /// Each call readies its own clone of the inner service.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let Self { service, inner } = self.clone();
        let span = tracing::info_span!("call", otel.name = request.uri().path());
        let span = trace::continued(span, header(&request, trace::HEADER));
        let credential = Credential::of(&request);
        let method = known_method(request.uri().path().rsplit('/').next().unwrap_or_default());
        let method = method.unwrap_or(NO_SUCH_METHOD);
        let audited_method = request.extensions().get().map_or(method, |Preceding(method)| method);
        let mut call = Call { service, method, audited_method, caller: None };
        let answer = async move {
            let response = if needs_credential(method) {
                match call.admit(credential).await {
                    Ok(callers) => call_as_each(callers, request, inner).await?,
                    Err(status) => status.into_http(),
                }
            } else {
                inner.oneshot(request).await?
            };
            call.audit(&response);
            Ok(response)
        };
        Box::pin(answer.instrument(span))
    }
}

struct Call {
    service: Service,
    method: &'static str,
    audited_method: &'static str,
    /// The caller is known once the credential is accepted, even if the method is then refused.
    caller: Option<Caller>,
}

impl Call {
    /// Returns the caller under each grant that may call the method.
    async fn admit(&mut self, credential: Credential) -> Result<Vec<Caller>, Status> {
        let caller = credential.authenticate(&self.service, self.method).await?;
        let caller = self.caller.insert(caller);
        Ok(caller.for_method(self.method)?)
    }

    fn audit(&self, response: &http::Response<Body>) {
        if let Some(refusal) = refusal_in(response) {
            self.service.note_refusal(self.caller.as_ref(), self.audited_method, refusal);
        }
    }
}

/// What a call has come with.
enum Credential {
    Bearer(String),
    Console(SignedIn),
    Missing,
}

impl Credential {
    fn of(request: &http::Request<Body>) -> Self {
        match header(request, "authorization").split_once(' ') {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Self::Bearer(token.trim().into()),
            _ => request.extensions().get().copied().map_or(Self::Missing, Self::Console),
        }
    }

    async fn authenticate(self, service: &Service, method: &str) -> Result<Caller, CallError> {
        match self {
            Self::Bearer(token) => service.bearer(&token, method).await,
            Self::Console(SignedIn(hash)) => service.caller(&hash).await,
            Self::Missing => {
                Err(Refusal::unauthenticated("this call needs the header `authorization: Bearer TOKEN`").into())
            }
        }
    }
}

fn header<'a>(request: &'a http::Request<Body>, name: &str) -> &'a str {
    request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// tonic keeps an error beside the response that it makes of it.
fn refusal_in(response: &http::Response<Body>) -> Option<&Refusal> {
    response.extensions().get::<Status>()?.source()?.downcast_ref()
}
