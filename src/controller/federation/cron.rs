//! Executes the rules of each CronFederatedHPA.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{FederationContext, RETRY_INTERVAL, build_valid_condition};
use crate::api::autoscaling::cron::{CronAutoscalerSpec, CronAutoscalerStatus, CronRule};
use crate::api::autoscaling::{
    AUTOSCALER_FIELD_MANAGER, AutoscalerSpec, CRON_FEDERATED_HPA, FEDERATED_HPA,
};
use crate::api::condition::set_transition_times;
use crate::api::object::ObjectExt;
use crate::federation::cron::{plan_executions, record_execution};
use crate::runtime::client::{ApiRequest, build_object_path};

/// A timer does not follow a change of the system clock.
const MAX_SLEEP_DURATION: Duration = Duration::from_mins(1);
const MAX_ATTEMPT_COUNT: usize = 3;

pub(super) async fn run_cron_autoscalers(context: &Arc<FederationContext>) {
    context
        .run_for_each_object(CRON_FEDERATED_HPA, run_cron_autoscaler)
        .await;
}

async fn run_cron_autoscaler(context: Arc<FederationContext>, object: Value) {
    let spec = CronAutoscalerSpec::from_object(&object);
    let mut stored = CronAutoscalerStatus::deserialize(&object["status"]).unwrap_or_default();
    let mut status = CronAutoscalerStatus {
        conditions: vec![build_valid_condition(&spec)],
        ..stored.clone()
    };
    set_transition_times(&mut status.conditions, &stored.conditions, Timestamp::now());
    loop {
        if let Ok(spec) = &spec {
            let mut plan = plan_executions(spec, &status.execution_histories, Timestamp::now());
            for (index, schedule_time) in plan.due_rules {
                let rule = &spec.rules[index];
                let mut result = execute_rule(&context, object.namespace(), spec, rule).await;
                for _ in 1..MAX_ATTEMPT_COUNT {
                    if result.is_err() {
                        tokio::time::sleep(RETRY_INTERVAL).await;
                        result = execute_rule(&context, object.namespace(), spec, rule).await;
                    }
                }
                record_execution(
                    &mut plan.histories[index],
                    rule,
                    (schedule_time, Timestamp::now()),
                    result,
                );
            }
            status.execution_histories = plan.histories;
        }
        let uid = object.get_metadata_field("uid");
        if status != stored {
            if context
                .write_status(CRON_FEDERATED_HPA, &object.to_key(), uid, &status)
                .await
                .is_err()
            {
                tokio::time::sleep(RETRY_INTERVAL).await;
                continue;
            }
            stored = status.clone();
        }
        let next_times = status
            .execution_histories
            .iter()
            .filter_map(|history| history.next_execution_time);
        let Some(next_time) = next_times.min().filter(|_| spec.is_ok()) else {
            return;
        };
        let delay =
            Duration::try_from(Timestamp::now().duration_until(next_time)).unwrap_or_default();
        tokio::time::sleep(delay.min(MAX_SLEEP_DURATION)).await;
    }
}

/// The error is the cause.
async fn execute_rule(
    context: &FederationContext,
    namespace: &str,
    spec: &CronAutoscalerSpec,
    rule: &CronRule,
) -> Result<(), String> {
    let target = &spec.scale_target_ref;
    if let Some(replicas) = rule.target_replicas {
        return context
            .scale_template(namespace, target, None, replicas.into())
            .await;
    }
    let key = target.to_key(namespace);
    let mut autoscaler = context
        .read_hub_object(FEDERATED_HPA.api_version, &key)
        .await?;
    let mut patch =
        json!({"metadata": {"resourceVersion": autoscaler["metadata"]["resourceVersion"]}});
    for (field, value) in [
        ("minReplicas", rule.target_min_replicas),
        ("maxReplicas", rule.target_max_replicas),
    ] {
        if let Some(value) = value {
            patch["spec"][field] = value.into();
        }
    }
    json_patch::merge(&mut autoscaler, &patch);
    AutoscalerSpec::from_object(&autoscaler)
        .map_err(|errors| format!("{key} would be invalid: {errors}"))?;
    let request = ApiRequest::merge_patch(
        build_object_path(FEDERATED_HPA, namespace, &target.name),
        &patch,
    );
    let result = context
        .hub
        .send_request(request.with_field_manager(AUTOSCALER_FIELD_MANAGER))
        .await;
    result
        .map(drop)
        .map_err(|error| format!("cannot patch {key}: {error}"))
}
