//! The CRDs of the kinds that span members: autoscalers, quotas, shared Services and rebalancers.

use super::schema::{build_constrained_schema, build_unconstrained_schema};
use super::{CrdDefinition, build_column, build_condition_column};
use crate::api::autoscaling::cron::{CronAutoscalerSpec, CronAutoscalerStatus};
use crate::api::autoscaling::{
    AutoscalerSpec, AutoscalerStatus, CRON_FEDERATED_HPA, FEDERATED_HPA,
};
use crate::api::multi_cluster_service::{
    MULTI_CLUSTER_SERVICE, MultiClusterServiceSpec, MultiClusterServiceStatus,
};
use crate::api::quota::{FEDERATED_QUOTA, QuotaSpec, QuotaStatus};
use crate::api::rebalancer::{REBALANCER, RebalancerSpec, RebalancerStatus};

pub(super) fn build_federation_definitions() -> [CrdDefinition; 5] {
    let kind_column = build_column("Reference-Kind", "string", ".spec.scaleTargetRef.kind");
    let name_column = build_column("Reference-Name", "string", ".spec.scaleTargetRef.name");
    [
        CrdDefinition {
            kind: FEDERATED_HPA,
            short_names: &["fhpa"],
            spec: build_constrained_schema::<AutoscalerSpec>("spec"),
            status: build_unconstrained_schema::<AutoscalerStatus>(),
            columns: vec![
                kind_column.clone(),
                name_column.clone(),
                build_column("MinPods", "integer", ".spec.minReplicas"),
                build_column("MaxPods", "integer", ".spec.maxReplicas"),
                build_column("Replicas", "integer", ".status.desiredReplicas"),
                build_condition_column("ScalingActive"),
            ],
        },
        CrdDefinition {
            kind: CRON_FEDERATED_HPA,
            short_names: &["cronfhpa"],
            spec: build_constrained_schema::<CronAutoscalerSpec>("spec"),
            status: build_unconstrained_schema::<CronAutoscalerStatus>(),
            columns: vec![kind_column, name_column, build_condition_column("Valid")],
        },
        CrdDefinition {
            kind: FEDERATED_QUOTA,
            short_names: &[],
            spec: build_constrained_schema::<QuotaSpec>("spec"),
            status: build_unconstrained_schema::<QuotaStatus>(),
            columns: vec![
                build_column("Overall", "string", ".status.overall"),
                build_column("Overall-Used", "string", ".status.overallUsed"),
                build_condition_column("Valid"),
            ],
        },
        CrdDefinition {
            kind: MULTI_CLUSTER_SERVICE,
            short_names: &["mcs"],
            spec: build_constrained_schema::<MultiClusterServiceSpec>("spec"),
            status: build_unconstrained_schema::<MultiClusterServiceStatus>(),
            columns: vec![
                build_condition_column("ServiceApplied"),
                build_condition_column("EndpointSliceDispatched"),
            ],
        },
        CrdDefinition {
            kind: REBALANCER,
            short_names: &[],
            spec: build_constrained_schema::<RebalancerSpec>("spec"),
            status: build_unconstrained_schema::<RebalancerStatus>(),
            columns: vec![build_column("Finished", "date", ".status.finishTime")],
        },
    ]
}
