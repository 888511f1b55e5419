//! The gRPC service for clients. Each method decodes its request, calls the service or an operation, and encodes the result.

mod auth;
mod client_api;
mod stack;
mod watch;

pub use auth::{Preceding, SignedIn};
pub use client_api::ClientApi;
use shipshape_proto::v1::{client_service_server::ClientService, *};
pub use stack::{LARGEST_HALT, LARGEST_REQUEST, Stack};
use tonic::{Request, Response, Status};
pub use watch::Watches;

use crate::{
    access::Caller,
    error::CallResult,
    input,
    service::{
        PolicyDetail,
        operations::{approvals, deletions, explanations, halts, plans, restores, tokens, volumes},
    },
    webhook,
};

type Reply<T> = Result<Response<T>, Status>;

/// Splits a request into the caller, whom `Authenticated` has let through, and the message.
fn decode<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let caller = request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("no token was checked"))?;
    Ok((caller, request.into_inner()))
}

fn reply<T>(result: CallResult<T>) -> Reply<T> {
    Ok(Response::new(result?))
}

#[tonic::async_trait]
impl ClientService for ClientApi {
    type WatchStream = watch::Events;

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<watch::Events> {
        let (caller, request) = decode(request)?;
        let events = self.watches.open(request, &caller).await?;
        Ok(Response::new(events))
    }

    async fn get_caller(&self, request: Request<GetCallerRequest>) -> Reply<GetCallerResponse> {
        let (caller, _) = decode(request)?;
        Ok(Response::new(client_api::describe(caller)))
    }

    async fn create_sign_in_link(&self, request: Request<CreateSignInLinkRequest>) -> Reply<CreateSignInLinkResponse> {
        let (caller, _) = decode(request)?;
        let code = self.service.open_link(&caller).await?;
        let url = format!("{}/console/sign-in?code={code}", self.console_url);
        Ok(Response::new(CreateSignInLinkResponse { url }))
    }

    async fn start_login(&self, request: Request<StartLoginRequest>) -> Reply<StartLoginResponse> {
        reply(self.service.start_login(request.into_inner(), &self.console_url).await)
    }

    async fn finish_login(&self, request: Request<FinishLoginRequest>) -> Reply<FinishLoginResponse> {
        reply(self.service.finish_login(request.into_inner()).await)
    }

    async fn logout(&self, request: Request<LogoutRequest>) -> Reply<LogoutResponse> {
        let authorization = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        reply(self.service.log_out(authorization).await.map(|()| LogoutResponse {}))
    }

    async fn get_overview(&self, request: Request<GetOverviewRequest>) -> Reply<GetOverviewResponse> {
        let (caller, GetOverviewRequest { hours }) = decode(request)?;
        reply(self.service.overview(hours, &caller).await)
    }

    async fn get_deletion(&self, request: Request<GetDeletionRequest>) -> Reply<GetDeletionResponse> {
        let (caller, GetDeletionRequest { id }) = decode(request)?;
        let deletion = deletions::get(&self.service, &id, &caller).await?;
        Ok(Response::new(GetDeletionResponse { deletion: Some(deletion) }))
    }

    async fn get_savings(&self, request: Request<GetSavingsRequest>) -> Reply<GetSavingsResponse> {
        let (caller, GetSavingsRequest { query, group_by, skip_usage }) = decode(request)?;
        let mut page = self.service.page(query, &caller).await?;
        page.skips_usage = skip_usage;
        let items = self.service.savings(&page, &group_by, self.prices.as_ref()).await?;
        Ok(Response::new(GetSavingsResponse { items }))
    }

    async fn count_deletions(&self, request: Request<CountDeletionsRequest>) -> Reply<CountDeletionsResponse> {
        let (caller, CountDeletionsRequest { query, group_by }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.count_deletions(&page, &group_by).await)
    }

    async fn add_cluster(&self, request: Request<AddClusterRequest>) -> Reply<AddClusterResponse> {
        let (caller, request) = decode(request)?;
        reply(self.invite_cluster(&request, &caller).await)
    }

    async fn label_cluster(&self, request: Request<LabelClusterRequest>) -> Reply<LabelClusterResponse> {
        let (caller, LabelClusterRequest { name, set, remove, dry_run }) = decode(request)?;
        caller.check_cluster(input::cluster_name(&name)?)?;
        input::cluster_labels(&set, &remove)?;
        reply(self.service.label_cluster(&name, &set, &remove, dry_run, &caller).await)
    }

    async fn remove_cluster(&self, request: Request<RemoveClusterRequest>) -> Reply<RemoveClusterResponse> {
        let (caller, RemoveClusterRequest { name }) = decode(request)?;
        caller.check_cluster(input::cluster_name(&name)?)?;
        self.service.remove_cluster(&name, &caller).await?;
        Ok(Response::new(RemoveClusterResponse {}))
    }

    async fn adopt_cluster(&self, request: Request<AdoptClusterRequest>) -> Reply<AdoptClusterResponse> {
        let (caller, AdoptClusterRequest { name }) = decode(request)?;
        caller.check_cluster(input::cluster_name(&name)?)?;
        self.service.adopt_cluster(&name, &caller).await?;
        let troubles = self.service.visible_sync_troubles(&caller).await.map_err(crate::error::CallError::from)?;
        Ok(Response::new(AdoptClusterResponse { warnings: troubles.adoption_warnings() }))
    }

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<ApplyResponse> {
        let (caller, ApplyRequest { documents, set, prune }) = decode(request)?;
        if prune || !set.is_empty() {
            input::plain_name("set", &set)?;
        }
        let input::Manifests { documents, clusters } = input::manifests(documents).await?;
        let items = self.service.apply_all(&documents, &clusters, &set, prune, &caller).await?;
        Ok(Response::new(ApplyResponse { items }))
    }

    async fn revert(&self, request: Request<RevertRequest>) -> Reply<RevertResponse> {
        let (caller, RevertRequest { key }) = decode(request)?;
        let applied = self.service.revert(&input::policy_key(key)?, &caller).await?;
        Ok(Response::new(RevertResponse { applied: Some(applied) }))
    }

    async fn sync(&self, request: Request<SyncRequest>) -> Reply<SyncResponse> {
        let (caller, request) = decode(request)?;
        reply(self.service.sync(request, &caller).await)
    }

    async fn disown(&self, request: Request<DisownRequest>) -> Reply<DisownResponse> {
        let (caller, request) = decode(request)?;
        reply(self.service.disown(request, &caller).await)
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<DeleteResponse> {
        let (caller, DeleteRequest { key, cascade }) = decode(request)?;
        self.service.delete_policy(&input::policy_key(key)?, cascade, &caller).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn get_delivery(&self, request: Request<GetDeliveryRequest>) -> Reply<GetDeliveryResponse> {
        let (caller, GetDeliveryRequest { keys }) = decode(request)?;
        let items = self.service.delivery(&keys, &caller).await?;
        Ok(Response::new(GetDeliveryResponse { items }))
    }

    async fn get_rollout(&self, request: Request<GetRolloutRequest>) -> Reply<GetRolloutResponse> {
        let (caller, GetRolloutRequest { key }) = decode(request)?;
        let rollout = self.service.rollout(&input::policy_key(key)?, &caller).await?;
        Ok(Response::new(GetRolloutResponse { rollout: Some(rollout) }))
    }

    async fn undo(&self, request: Request<UndoRequest>) -> Reply<UndoResponse> {
        let (caller, UndoRequest { key, to_revision }) = decode(request)?;
        reply(self.service.undo(&input::policy_key(key)?, to_revision, &caller).await)
    }

    async fn halt(&self, request: Request<HaltRequest>) -> Reply<HaltResponse> {
        let (caller, HaltRequest { clusters }) = decode(request)?;
        let items = halts::halt(&self.service, &input::selector(&clusters)?, &caller).await?;
        Ok(Response::new(HaltResponse { items }))
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Reply<ResumeResponse> {
        let (caller, ResumeRequest { clusters }) = decode(request)?;
        let items = halts::resume(&self.service, &input::selector(&clusters)?, &caller).await?;
        Ok(Response::new(ResumeResponse { items }))
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (caller, request) = decode(request)?;
        let token = tokens::create(&self.service, request, &caller).await?;
        Ok(Response::new(CreateTokenResponse { token }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<RevokeTokenResponse> {
        let (caller, RevokeTokenRequest { name }) = decode(request)?;
        tokens::revoke(&self.service, &name, &caller).await?;
        Ok(Response::new(RevokeTokenResponse {}))
    }

    async fn create_join_token(&self, request: Request<CreateJoinTokenRequest>) -> Reply<CreateJoinTokenResponse> {
        let (caller, request) = decode(request)?;
        reply(self.invite_fleet(&request, &caller).await)
    }

    async fn revoke_join_token(&self, request: Request<RevokeJoinTokenRequest>) -> Reply<RevokeJoinTokenResponse> {
        let (caller, RevokeJoinTokenRequest { name }) = decode(request)?;
        self.service.revoke_fleet_token(input::plain_name("join token", &name)?, &caller).await?;
        Ok(Response::new(RevokeJoinTokenResponse {}))
    }

    async fn create_webhook(&self, request: Request<CreateWebhookRequest>) -> Reply<CreateWebhookResponse> {
        let (caller, request) = decode(request)?;
        input::plain_name("webhook", &request.name)?;
        let webhook = webhook::Webhook::new(request)?;
        self.service.create_webhook(&webhook, &caller).await?;
        Ok(Response::new(CreateWebhookResponse { signing_secret: webhook.signing_secret() }))
    }

    async fn delete_webhook(&self, request: Request<DeleteWebhookRequest>) -> Reply<DeleteWebhookResponse> {
        let (caller, DeleteWebhookRequest { name }) = decode(request)?;
        self.service.delete_webhook(input::plain_name("webhook", &name)?, &caller).await?;
        Ok(Response::new(DeleteWebhookResponse {}))
    }

    async fn test_webhook(&self, request: Request<TestWebhookRequest>) -> Reply<TestWebhookResponse> {
        let (_, TestWebhookRequest { name }) = decode(request)?;
        let webhook = self.service.webhook(input::plain_name("webhook", &name)?).await?;
        self.notifier.test(&webhook).await?;
        Ok(Response::new(TestWebhookResponse {}))
    }

    async fn plan(&self, request: Request<PlanRequest>) -> Reply<PlanResponse> {
        let (caller, request) = decode(request)?;
        reply(plans::answer(&self.service, request, &caller).await)
    }

    async fn explain(&self, request: Request<ExplainRequest>) -> Reply<ExplainResponse> {
        let (caller, request) = decode(request)?;
        reply(explanations::explain(&self.service, request, &caller).await)
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> Reply<RestoreResponse> {
        let (caller, request) = decode(request)?;
        reply(restores::restore(&self.service, &request, &caller).await)
    }

    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Reply<ListVolumesResponse> {
        let (caller, ListVolumesRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(volumes::list(&self.service, &page).await)
    }

    async fn free_volume(&self, request: Request<FreeVolumeRequest>) -> Reply<FreeVolumeResponse> {
        let (caller, request) = decode(request)?;
        reply(volumes::free(&self.service, request, &caller).await)
    }

    async fn get_manifest(&self, request: Request<GetManifestRequest>) -> Reply<GetManifestResponse> {
        let (caller, GetManifestRequest { id }) = decode(request)?;
        let manifest = deletions::manifest(&self.service, &id, &caller).await?;
        Ok(Response::new(GetManifestResponse { manifest }))
    }

    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Reply<GetUsageResponse> {
        let (caller, request) = decode(request)?;
        reply(explanations::usage(&self.service, request, &caller).await)
    }

    async fn approve(&self, request: Request<ApproveRequest>) -> Reply<ApproveResponse> {
        let (caller, request) = decode(request)?;
        reply(approvals::approve(&self.service, request, &caller).await)
    }

    async fn rotate_ca(&self, request: Request<RotateCaRequest>) -> Reply<RotateCaResponse> {
        let (caller, request) = decode(request)?;
        Ok(Response::new(RotateCaResponse { status: Some(self.rotation.rotate(request, &caller).await?) }))
    }

    async fn retire_ca(&self, request: Request<RetireCaRequest>) -> Reply<RetireCaResponse> {
        let (caller, request) = decode(request)?;
        Ok(Response::new(RetireCaResponse { status: Some(self.rotation.retire(request, &caller).await?) }))
    }

    async fn get_ca_status(&self, _: Request<GetCaStatusRequest>) -> Reply<GetCaStatusResponse> {
        Ok(Response::new(GetCaStatusResponse { status: Some(self.rotation.status().await?) }))
    }

    async fn get_ca(&self, _: Request<GetCaRequest>) -> Reply<GetCaResponse> {
        Ok(Response::new(GetCaResponse { pem: self.authority.trust().bundle() }))
    }

    async fn diagnose(&self, request: Request<DiagnoseRequest>) -> Reply<DiagnoseResponse> {
        let (caller, DiagnoseRequest { cluster }) = decode(request)?;
        reply(self.run_checks(&cluster, &caller).await)
    }

    async fn list_clusters(&self, request: Request<ListClustersRequest>) -> Reply<ListClustersResponse> {
        let (caller, ListClustersRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.clusters(&page).await)
    }

    async fn list_policies(&self, request: Request<ListPoliciesRequest>) -> Reply<ListPoliciesResponse> {
        let (caller, ListPoliciesRequest { query, summary }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        let detail = if summary { PolicyDetail::PhaseCounts } else { PolicyDetail::Clusters };
        reply(self.service.policies(&page, detail, &caller).await)
    }

    async fn list_budgets(&self, request: Request<ListBudgetsRequest>) -> Reply<ListBudgetsResponse> {
        let (caller, ListBudgetsRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.budgets(&page).await)
    }

    async fn list_deletions(&self, request: Request<ListDeletionsRequest>) -> Reply<ListDeletionsResponse> {
        let (caller, ListDeletionsRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.deletions(&page).await)
    }

    async fn list_changes(&self, request: Request<ListChangesRequest>) -> Reply<ListChangesResponse> {
        let (caller, ListChangesRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.changes(&page).await)
    }

    async fn list_recommendations(
        &self,
        request: Request<ListRecommendationsRequest>,
    ) -> Reply<ListRecommendationsResponse> {
        let (caller, ListRecommendationsRequest { query, skip_usage }) = decode(request)?;
        let mut page = self.service.page(query, &caller).await?;
        page.skips_usage = skip_usage;
        reply(self.priced_recommendations(&page).await)
    }

    async fn list_savings(&self, request: Request<ListSavingsRequest>) -> Reply<ListSavingsResponse> {
        let (caller, ListSavingsRequest { query, group_by, steps }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.list_savings(&page, &group_by, steps, self.prices.as_ref()).await)
    }

    async fn list_findings(&self, request: Request<ListFindingsRequest>) -> Reply<ListFindingsResponse> {
        let (caller, request) = decode(request)?;
        reply(self.service.findings(request, &caller, self.prices.as_ref()).await)
    }

    async fn list_finding_groups(
        &self,
        request: Request<ListFindingGroupsRequest>,
    ) -> Reply<ListFindingGroupsResponse> {
        let (caller, request) = decode(request)?;
        reply(self.service.finding_groups(request, &caller, self.prices.as_ref()).await)
    }

    async fn list_surveys(&self, request: Request<ListSurveysRequest>) -> Reply<ListSurveysResponse> {
        let (caller, request) = decode(request)?;
        reply(self.service.surveys(request, &caller).await)
    }

    async fn list_revisions(&self, request: Request<ListRevisionsRequest>) -> Reply<ListRevisionsResponse> {
        let (caller, ListRevisionsRequest { key, query }) = decode(request)?;
        let key = input::policy_key(key)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.history(&key, &page, &caller).await)
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let (caller, ListTokensRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.tokens(&page, &caller).await)
    }

    async fn list_join_tokens(&self, request: Request<ListJoinTokensRequest>) -> Reply<ListJoinTokensResponse> {
        let (caller, ListJoinTokensRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.fleet_tokens(&page, &caller).await)
    }

    async fn list_webhooks(&self, request: Request<ListWebhooksRequest>) -> Reply<ListWebhooksResponse> {
        let (caller, ListWebhooksRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.list_webhooks(&page).await)
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Reply<ListAuditResponse> {
        let (caller, ListAuditRequest { query }) = decode(request)?;
        let page = self.service.page(query, &caller).await?;
        reply(self.service.audit(&page, &caller).await)
    }
}
