//! Requests the rescheduling that each WorkloadRebalancer lists.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{FederationContext, RETRY_INTERVAL};
use crate::api::binding::get_binding_resource;
use crate::api::condition::truncate_timestamp_to_second;
use crate::api::object::ObjectExt;
use crate::api::rebalancer::{
    ObservedWorkload, REBALANCER, RebalanceResult, RebalancerSpec, RebalancerStatus, WorkloadRef,
};
use crate::runtime::client::{
    ApiRequest, Error, build_object_path, build_path_from_metadata, ignore_not_found,
};

pub(super) async fn run_rebalancers(context: &Arc<FederationContext>) {
    context
        .run_for_each_object(REBALANCER, run_rebalancer)
        .await;
}

async fn run_rebalancer(context: Arc<FederationContext>, object: Value) {
    let spec = match RebalancerSpec::from_object(&object) {
        Ok(spec) => spec,
        Err(errors) => {
            return tracing::warn!(object = %object.to_key(), %errors, "object failed validation");
        }
    };
    let mut status = RebalancerStatus::deserialize(&object["status"]).unwrap_or_default();
    while let Err(error) = execute_rebalancer(&context, &object, &spec, &mut status).await {
        tracing::warn!(object = %object.to_key(), %error, "cannot rebalance; retrying");
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

async fn execute_rebalancer(
    context: &FederationContext,
    object: &Value,
    spec: &RebalancerSpec,
    status: &mut RebalancerStatus,
) -> Result<(), Error> {
    let uid = object.get_metadata_field("uid");
    if object["status"]["observedGeneration"] != object.generation() {
        for workload in &spec.workloads {
            if status
                .observed_workloads
                .iter()
                .all(|observed| observed.workload != *workload)
            {
                status
                    .observed_workloads
                    .push(request_rescheduling(context, workload).await?);
                status.finish_time = Some(truncate_timestamp_to_second(Timestamp::now()));
            }
        }
        status
            .observed_workloads
            .retain(|observed| spec.workloads.contains(&observed.workload));
        status.observed_generation = object.generation();
        context
            .write_status(REBALANCER, &object.to_key(), uid, &*status)
            .await?;
    }
    if let (Some(seconds), Some(finished_at)) =
        (spec.ttl_seconds_after_finished, status.finish_time)
    {
        let remaining = SignedDuration::from_secs(seconds.into())
            - Timestamp::now().duration_since(finished_at);
        tokio::time::sleep(Duration::try_from(remaining).unwrap_or_default()).await;
        let deletion =
            ApiRequest::delete(build_object_path(REBALANCER, "", object.name()), Some(uid));
        ignore_not_found(context.hub.send_request(deletion).await)?;
    }
    Ok(())
}

async fn request_rescheduling(
    context: &FederationContext,
    workload: &WorkloadRef,
) -> Result<ObservedWorkload, Error> {
    let (result, reason) = match context.hub.get_binding(&workload.to_key()).await? {
        None => (RebalanceResult::Failed, "ReferencedBindingNotFound"),
        Some(binding) => {
            let path = build_path_from_metadata(
                get_binding_resource(&workload.namespace),
                &binding.metadata,
            );
            let patch = json!({"spec": {"rescheduleTriggeredAt": Timestamp::now()}});
            context
                .hub
                .send_request(ApiRequest::merge_patch(path, &patch))
                .await?;
            (RebalanceResult::Successful, "")
        }
    };
    Ok(ObservedWorkload {
        workload: workload.clone(),
        result,
        reason: reason.to_owned(),
    })
}
