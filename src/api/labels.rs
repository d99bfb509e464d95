//! Well-known names, labels and annotations. The values are stored data and must never change.

/// The field manager of every write.
pub(crate) const FIELD_MANAGER: &str = "pennant";
/// The namespace of the hub's identity Secret, its Lease and generated Secrets.
pub const SYSTEM_NAMESPACE: &str = "pennant-system";
/// The namespace of member credentials on the hub, and of the hub's ServiceAccount on a member.
pub const CLUSTER_NAMESPACE: &str = "karmada-cluster";
/// The Secret in [`SYSTEM_NAMESPACE`] with the hub's `id` and the `hashKey` for Secret content.
pub const IDENTITY_SECRET: &str = "hub";
/// Label and type of a Secret in [`SYSTEM_NAMESPACE`] that stores a chunk of a snapshot. The value
/// is the snapshot id.
pub const SNAPSHOT: &str = "pennant.dev/snapshot";
/// The ConfigMap on a member in which each hub records its deletions, under its id.
pub(crate) const DELETION_LOG: &str = "pennant-deletions";
/// The namespace of [`DELETION_LOG`], which every member has.
pub(crate) const DELETION_LOG_NAMESPACE: &str = "kube-system";

/// Label on a member object: the id of the hub that owns it.
pub const HUB: &str = "pennant.dev/hub";
/// Annotation on a member object: the hash of the rendered manifest that was applied.
pub const HASH: &str = "pennant.dev/hash";
/// Annotation on a member object: `UID/GENERATION` of the binding under which it was written.
pub(crate) const BINDING: &str = "pennant.dev/binding";
/// Annotation on a member object: the hub state from which it was written.
pub(crate) const WRITE: &str = "pennant.dev/write";
/// Annotation on [`IDENTITY_SECRET`]: the checkpoints that [`WRITE`] refers to.
pub(crate) const CHECKPOINTS: &str = "pennant.dev/checkpoints";
/// Annotation on a member object: the ClusterOverridePolicy rules that were applied.
pub const APPLIED_CLUSTER_OVERRIDES: &str = "policy.karmada.io/applied-cluster-overrides";
/// Annotation on a member object: the OverridePolicy rules that were applied.
pub const APPLIED_OVERRIDES: &str = "policy.karmada.io/applied-overrides";
/// Both applied-overrides annotations, in the order in which their rules apply.
pub(crate) const OVERRIDE_RECORDS: [&str; 2] = [APPLIED_CLUSTER_OVERRIDES, APPLIED_OVERRIDES];
/// Every annotation that the hub adds to a member object.
pub(crate) const HUB_ANNOTATIONS: [&str; 5] = [
    HASH,
    BINDING,
    WRITE,
    APPLIED_OVERRIDES,
    APPLIED_CLUSTER_OVERRIDES,
];

/// Annotation on a template: `always` allows the hub to delete member objects that store data.
pub(crate) const DELETE: &str = "pennant.dev/delete";
/// Annotation on a template: `true` allows the hub to delete and recreate a member object to change
/// an immutable field.
pub(crate) const RECREATE: &str = "pennant.dev/recreate";
/// Annotation on a template: `overwrite` or `abort` takes precedence over the policy's
/// `conflictResolution`.
pub(crate) const CONFLICT_RESOLUTION: &str = "work.karmada.io/conflict-resolution";
/// Label on a template: `true` retains the member object's `spec.replicas` after its creation.
pub(crate) const RETAIN_REPLICAS: &str = "resourcetemplate.karmada.io/retain-replicas";
/// Label on a template: `Always` protects it from deletion.
pub const DELETION_PROTECTED: &str = "resourcetemplate.karmada.io/deletion-protected";
/// Label on a template: another controller propagates the template.
pub(crate) const CLAIMED_BY: &str = "resourcetemplate.karmada.io/claimed-by";
/// Label on a Namespace: `true` disables its automatic propagation to every member.
pub(crate) const SKIP_AUTO_PROPAGATION: &str = "namespace.karmada.io/skip-auto-propagation";
/// Label on the parent object of an ApplySet: the set's id.
pub const APPLY_SET_ID: &str = "applyset.kubernetes.io/id";
/// Label on a hub object: the id of the ApplySet that it belongs to.
pub const APPLY_SET_PART_OF: &str = "applyset.kubernetes.io/part-of";

/// The NoSchedule taint of `pennant cordon`.
pub(crate) const UNSCHEDULABLE_TAINT: &str = "cluster.karmada.io/unschedulable";
/// The NoExecute taint of `pennant drain`.
pub(crate) const DRAINED_TAINT: &str = "pennant.dev/drained";
/// The NoSchedule taint that a member implicitly has while it is not ready.
pub(crate) const NOT_READY_TAINT: &str = "cluster.karmada.io/not-ready";

/// Annotation in which client-side `kubectl apply` stores the last applied manifest.
pub(crate) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
