//! Finds the replicas that stay unschedulable on a member, and records them in their binding.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{FederationContext, ReadyMember};
use crate::api::binding::ResourceBinding;
use crate::api::object::ObjectExt;
use crate::api::{POD, RESOURCE_BINDING};
use crate::federation::descheduler::{compute_replica_limit, is_stuck_pod};
use crate::runtime::client::{ApiRequest, Error, ListQuery, build_path_from_metadata};

/// The number of checks within `--unschedulable-threshold`.
const CHECKS_PER_THRESHOLD: u32 = 5;

pub(super) async fn run_descheduler(context: &FederationContext, member: &ReadyMember) {
    let mut needs_capacity = context.signals.needs_capacity.clone();
    while needs_capacity
        .wait_for(|is_needed| *is_needed)
        .await
        .is_ok()
    {
        let interval = context.config.unschedulable_threshold / CHECKS_PER_THRESHOLD;
        tokio::time::sleep(interval.max(super::RETRY_INTERVAL)).await;
        // Boxed, so that an idle member does not reserve the memory of a check.
        if let Err(error) = Box::pin(check_member(context, member)).await {
            tracing::debug!(%error, "cannot check for unschedulable pods");
        }
    }
}

async fn check_member(context: &FederationContext, member: &ReadyMember) -> Result<(), Error> {
    let threshold = SignedDuration::try_from(context.config.unschedulable_threshold)
        .unwrap_or(SignedDuration::MAX);
    let now = Timestamp::now();
    let is_stuck = |pod: &Value| is_stuck_pod(pod, threshold, now);
    let mut namespaces = BTreeSet::new();
    for query in member.split_query(ListQuery {
        field_selector: "spec.nodeName=".into(),
        ..ListQuery::new(POD)
    }) {
        let pods = member.client.list_objects(&query).await?;
        namespaces.extend(
            pods.iter()
                .filter(|pod| is_stuck(pod))
                .map(|pod| pod.namespace().to_owned()),
        );
    }
    for namespace in namespaces {
        // The bindings are read first, so that a share that has since grown fails the precondition.
        let query = ListQuery {
            namespace: namespace.clone(),
            ..ListQuery::new(RESOURCE_BINDING)
        };
        let bindings = context.hub.list_objects(&query).await?;
        let pods = member
            .client
            .list_objects(&ListQuery {
                namespace,
                ..ListQuery::new(POD)
            })
            .await?;
        for binding in bindings
            .iter()
            .filter_map(|object| ResourceBinding::from_object(object).ok())
        {
            let target = binding
                .spec
                .clusters
                .iter()
                .find(|target| target.name == member.cluster);
            let Some(share) = target
                .and_then(|target| target.replicas)
                .filter(|_| binding.spec.is_placed_by_capacity)
            else {
                continue;
            };
            let api_version = &binding.spec.resource.object.api_version;
            let Ok(template) = context
                .read_hub_object(api_version, &binding.get_template_key())
                .await
            else {
                continue;
            };
            let selector = context
                .get_interpreters()
                .get_pod_selector(&template)
                .ok()
                .flatten();
            let Some(limit) = selector
                .and_then(|selector| compute_replica_limit(share, &selector, &pods, is_stuck))
            else {
                continue;
            };
            let patch = json!({
                "metadata": {"resourceVersion": binding.metadata.resource_version},
                "spec": {"replicaLimits": {&member.cluster: limit}},
            });
            let request = ApiRequest::merge_patch(
                build_path_from_metadata(RESOURCE_BINDING, &binding.metadata),
                &patch,
            );
            match context.hub.send_request(request).await {
                Ok(_) => {
                    tracing::info!(template = %binding.get_template_key(), share, limit, "replicas are unschedulable")
                }
                Err(error) => tracing::debug!(%error, "cannot record unschedulable replicas"),
            }
        }
    }
    Ok(())
}
