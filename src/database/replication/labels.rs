//! The labels and annotations that the operator writes. Their keys are stored, so never change one.

/// Annotation on a StatefulSet: its [`ReplicaGroupState`](super::ReplicaGroupState).
pub const STATE: &str = "pennant.dev/group-state";
/// Annotation on a StatefulSet: its [`ReplicaGroupStatus`](super::ReplicaGroupStatus).
pub const STATUS: &str = "pennant.dev/group-status";
/// Annotation on a StatefulSet: the last [`OperationRequest`](super::OperationRequest).
pub const REQUEST: &str = "pennant.dev/request";
/// Annotation on a pod template, Job, PVC or VolumeSnapshot: the UID of the operation that wrote it.
pub(crate) const OPERATION: &str = "pennant.dev/operation";
/// Annotation on a pod: the desired configuration hash. A change makes the kubelet refresh mounts.
pub(crate) const CONFIG_DESIRED: &str = "pennant.dev/config-wanted";
/// Annotation on a pod: the hash of the configuration that its server has loaded.
pub(crate) const CONFIG_LOADED: &str = "pennant.dev/config-loaded";
/// Annotation on a pod: the hash of a configuration that its reload command rejected, and the cause.
pub(crate) const CONFIG_REJECTED: &str = "pennant.dev/config-rejected";
/// Annotation on a backup: its database, component, engine, leader and PVC.
pub(crate) const BACKUP_SOURCE: &str = "pennant.dev/backup-source";
/// Annotation on a backup: its completion time.
pub(crate) const BACKUP_FINISHED: &str = "pennant.dev/backup-finished";

/// Annotation on a pod: the desired number of pods.
pub(crate) const REPLICAS: &str = "apps.kubeblocks.io/component-replicas";
/// Annotation on a pod of a Replication component: the primary's name.
pub(crate) const PRIMARY: &str = "rs.apps.kubeblocks.io/primary";
/// Annotation on a pod: the election term of its role.
pub(crate) const TERM: &str = "apps.kubeblocks.io/last-role-snapshot-version";
/// Label on a Job: `pod-update` or `membership-reconfiguration`.
pub(crate) const JOB_SCENARIO: &str = "rsm.workloads.kubeblocks.io/job-scenario";
/// Label on a Job: its action.
pub(crate) const JOB_TYPE: &str = "rsm.workloads.kubeblocks.io/job-type";
/// Label on a Job: whether its outcome has been processed.
pub(crate) const JOB_HANDLED: &str = "rsm.workloads.kubeblocks.io/job-handled";
