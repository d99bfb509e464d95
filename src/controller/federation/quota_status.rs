//! Reports the usage of each FederatedResourceQuota. The planner enforces the limits.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{FederationContext, RETRY_INTERVAL, build_valid_condition};
use crate::api::RESOURCE_BINDING;
use crate::api::condition::set_transition_times;
use crate::api::object::ObjectExt;
use crate::api::quota::{
    FEDERATED_QUOTA, MemberQuotaStatus, QuotaSpec, QuotaStatus, RESOURCE_QUOTA, normalize_quota_key,
};
use crate::propagation::interpreter::{ResourceList, add_resources};
use crate::runtime::client::{ApiRequest, ListQuery, build_object_path};
use crate::runtime::reflector::Reflector;

const MEMBER_POLL_INTERVAL: Duration = Duration::from_secs(10);
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(500);

pub(super) async fn report_quota_statuses(context: &Arc<FederationContext>) {
    context
        .run_for_each_object(FEDERATED_QUOTA, report_quota_status)
        .await;
}

async fn report_quota_status(context: Arc<FederationContext>, object: Value) {
    let spec = QuotaSpec::from_object(&object);
    let mut stored = QuotaStatus::deserialize(&object["status"]).unwrap_or_default();
    let query = ListQuery {
        namespace: object.namespace().to_owned(),
        ..ListQuery::new(RESOURCE_BINDING)
    };
    let mut usages = Reflector::watch_projections(&context.hub, vec![query], |binding| {
        ResourceList::deserialize(&binding["spec"]["quotaUsage"]).unwrap_or_default()
    });
    loop {
        usages.wait_until_listed().await;
        let mut status = QuotaStatus {
            conditions: vec![build_valid_condition(&spec)],
            ..QuotaStatus::default()
        };
        set_transition_times(&mut status.conditions, &stored.conditions, Timestamp::now());
        if let Ok(spec) = &spec {
            let mut total = ResourceList::new();
            usages
                .read_store()
                .objects
                .values()
                .for_each(|usage| add_resources(&mut total, usage));
            let get_usage = |key: &String| {
                let usage = normalize_quota_key(key).and_then(|key| total.get(&key).copied());
                (key.clone(), usage.unwrap_or_default())
            };
            status.overall_used = spec.overall.keys().map(get_usage).collect();
            status.overall = spec.overall.clone();
            let reads = (spec.static_assignments.iter())
                .map(|assignment| read_member_status(&context, &assignment.cluster_name, &object));
            status.aggregated_status = join_all(reads).await.into_iter().flatten().collect();
        }
        let uid = object.get_metadata_field("uid");
        if status != stored
            && context
                .write_status(FEDERATED_QUOTA, &object.to_key(), uid, &status)
                .await
                .is_ok()
        {
            stored = status;
        }
        tokio::time::sleep(MIN_WRITE_INTERVAL).await;
        _ = tokio::time::timeout(MEMBER_POLL_INTERVAL, usages.wait_for_change()).await;
    }
}

async fn read_member_status(
    context: &FederationContext,
    cluster: &str,
    quota: &Value,
) -> Option<MemberQuotaStatus> {
    let (_, client) = context.get_member_client(cluster)?;
    let request = ApiRequest::get(build_object_path(
        RESOURCE_QUOTA,
        quota.namespace(),
        quota.name(),
    ));
    let live: Value = client
        .request_json(request.with_timeout(RETRY_INTERVAL))
        .await
        .ok()?;
    let status = MemberQuotaStatus::deserialize(&live["status"]).ok()?;
    Some(MemberQuotaStatus {
        cluster_name: cluster.to_owned(),
        ..status
    })
}
