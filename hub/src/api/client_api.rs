//! What the API's methods work with, and the answers that draw on more than the service.

use std::sync::Arc;

use shipshape_proto::v1::{
    AddClusterRequest, AddClusterResponse, CreateJoinTokenRequest, CreateJoinTokenResponse, DiagnoseResponse,
    GetCallerResponse, ListRecommendationsResponse,
};

use super::Watches;
use crate::{
    access::Caller,
    config::Joining,
    error::CallResult,
    http_server::HttpCertificate,
    input,
    notices::Notifier,
    pki::Authority,
    rotation::Rotation,
    secrets,
    service::{Page, Prices, Service, operations::doctor},
};

pub struct ClientApi {
    pub service: Service,
    pub authority: Arc<Authority>,
    pub rotation: Arc<Rotation>,
    pub http_certificate: Option<Arc<HttpCertificate>>,
    pub watches: Watches,
    pub notifier: Notifier,
    pub prices: Option<Prices>,
    pub joining: Joining,
    pub console_url: String,
}

impl ClientApi {
    /// Adds a cluster, and returns all that its agent needs to join.
    pub(super) async fn invite_cluster(
        &self,
        request: &AddClusterRequest,
        caller: &Caller,
    ) -> CallResult<AddClusterResponse> {
        input::cluster_name(&request.name)?;
        input::cluster_labels(&request.labels, &[])?;
        let token = secrets::new_join_token(self.authority.fingerprint());
        let expires_at = Some(self.service.add_cluster(request, &token.hash(), caller).await?);
        let Joining { hub_url, agent_chart, agent_image } = self.joining.clone();
        Ok(AddClusterResponse { join_token: token.reveal(), expires_at, hub_url, agent_chart, agent_image })
    }

    /// Makes a join token that several clusters can use.
    pub(super) async fn invite_fleet(
        &self,
        request: &CreateJoinTokenRequest,
        caller: &Caller,
    ) -> CallResult<CreateJoinTokenResponse> {
        input::plain_name("join token", &request.name)?;
        input::cluster_labels(&request.labels, &[])?;
        let token = secrets::new_join_token(self.authority.fingerprint());
        let expires_at = Some(self.service.create_fleet_token(request, &token.hash(), caller).await?);
        Ok(CreateJoinTokenResponse { join_token: token.reveal(), expires_at })
    }

    /// Checks the cluster, or the hub if no cluster is named.
    pub(super) async fn run_checks(&self, cluster: &str, caller: &Caller) -> CallResult<DiagnoseResponse> {
        let items = if cluster.is_empty() {
            doctor::check_hub(&self.service, &self.authority, self.http_certificate.as_deref(), caller).await?
        } else {
            doctor::check_cluster(&self.service, cluster, caller).await?
        };
        Ok(DiagnoseResponse { items, at: Some(jiff::Timestamp::now().into()) })
    }

    /// Lists recommendations, with the savings achieved so far among the totals.
    pub(super) async fn priced_recommendations(&self, page: &Page) -> CallResult<ListRecommendationsResponse> {
        let prices = self.prices.as_ref();
        let listing = self.service.recommendations(page, prices);
        if !page.is_first() {
            return listing.await;
        }
        let (mut response, achieved) = tokio::try_join!(listing, self.service.achieved(page, prices))?;
        if let Some(totals) = &mut response.totals {
            totals.achieved = Some(achieved);
        }
        Ok(response)
    }
}

pub(super) fn describe(caller: Caller) -> GetCallerResponse {
    GetCallerResponse {
        expires_at: caller.expires_at().map(Into::into),
        name: caller.name,
        role: caller.role.as_str().into(),
        cluster_selector: caller.scope.to_string(),
        namespaces: caller.namespaces.unwrap_or_default(),
    }
}
