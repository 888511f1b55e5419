//! The admission webhooks. Every replica serves them, and the leader registers them.
//!
//! | Path | Type | What it does |
//! |---|---|---|
//! | `/pods` | Mutating | Gives a new pod its size. |
//! | `/authors` | Mutating | Checks a local policy and its author's rights, and notes who the author is. |
//! | `/policies` | Validating | Checks the policy again, as the other mutating webhooks have left it. |

mod admission;
mod certificate;
mod configurations;
mod merge;
mod pods;
mod policies;
mod registration;
mod rights;
#[cfg(test)]
mod tests;
mod trial;

use std::sync::Arc;

use admission::Review;
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Path, State},
    routing::post,
};
use configurations::{AUTHORS_HOOK, PODS_HOOK};
pub use registration::keep_registered;
use serde_json::Value;
use shipshape_core::{object::Resource, pods::Node};
use shipshape_transport::TlsListener;
use tokio::{net::TcpListener, sync::watch};

use crate::{
    cluster::{Api, Cache, Watches},
    config::Config,
    error::Error,
    journal::Journal,
    policies::CurrentPolicies,
};

/// A review holds an object twice, and the API server takes objects of 3 MiB.
const LARGEST_REVIEW: usize = 8 << 20;

/// What the webhooks need of the agent.
pub struct Context {
    pub api: Api,
    pub config: Arc<Config>,
    pub journal: Arc<Journal>,
    pub policies: Arc<CurrentPolicies>,
    pub sizing: crate::pods::Context,
}

pub struct Server {
    context: Arc<Context>,
    listener: TlsListener,
}

#[derive(Clone)]
struct ServerState {
    context: Arc<Context>,
    nodes: Arc<Cache<Node>>,
}

impl Server {
    /// Returns `None` if the agent has no webhooks.
    pub async fn prepare(context: &Arc<Context>, listener: Option<TcpListener>) -> Result<Option<Self>, Error> {
        let Some(listener) = listener else { return Ok(None) };
        let Some(options) = &context.config.webhook else { return Ok(None) };
        let acceptor = certificate::acceptor(context, &options.address).await?;
        Ok(Some(Self { context: context.clone(), listener: TlsListener::new(listener, acceptor) }))
    }

    pub async fn run(self) {
        let watches = Watches::new(self.context.api.clone());
        let nodes = Arc::new(Cache::new(&watches, &Resource::nodes(), Node::of, watch::Sender::new(())));
        let router = Router::new()
            .route("/{hook}", post(review))
            .layer(DefaultBodyLimit::max(LARGEST_REVIEW))
            .with_state(ServerState { context: self.context, nodes });
        if let Err(error) = axum::serve(self.listener, router).await {
            tracing::error!(%error, "cannot serve the webhooks");
        }
    }
}

async fn review(
    State(ServerState { context, nodes }): State<ServerState>,
    Path(hook): Path<String>,
    Json(Review { request }): Json<Review>,
) -> Json<Value> {
    Json(match hook.as_str() {
        PODS_HOOK => request.answer(pods::size(&context, &nodes, &request).await),
        AUTHORS_HOOK => request.answer(policies::mutate(&context.api, &request).await),
        _ => request.answer(policies::validate(&context.api, &request).await),
    })
}
