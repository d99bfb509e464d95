//! The labels and annotations of databases and their objects. The values are stored data and must
//! never change.

/// Annotation on a database: `true` allows data volumes without a PVC template.
pub(crate) const EPHEMERAL: &str = "pennant.dev/ephemeral";
/// Annotation on a database: the DNS domain of its member.
pub(crate) const CLUSTER_DOMAIN: &str = "pennant.dev/cluster-domain";
/// Annotation on a database: the user and group ID of its pods, or `platform` to set none.
pub(crate) const RUN_AS_USER: &str = "pennant.dev/run-as-user";
/// Label on a StatefulSet whose controller runs on the member, and on that controller's pods: the
/// StatefulSet's name.
pub(crate) const CONTROLLER: &str = "pennant.dev/controller";
/// Annotation on a database: the image of the config-manager sidecar, which is omitted if this is
/// unset.
pub(crate) const CONFIG_MANAGER_IMAGE: &str = "pennant.dev/config-manager-image";
/// Annotation on a database: a time. Each later value replaces its generated passwords.
pub(crate) const ROTATE_CREDENTIALS: &str = "pennant.dev/rotate-credentials";
/// Annotation on a ClusterDefinition: `true` declares that its MySQL pods configure replication
/// themselves.
pub(crate) const SELF_REPLICATING: &str = "pennant.dev/self-replicating";
/// Annotation on a rendered ConfigMap: `true` if it contains a password or a key, and must be
/// treated as a Secret.
pub(crate) const SENSITIVE: &str = "pennant.dev/sensitive";
/// Annotation on a pod template: the hash of the config content that the pods read at startup.
pub(crate) const CONFIG_HASH: &str = "pennant.dev/config-hash";
/// Annotation on a pod template: the keyed hash of its certificate and secret config files.
pub(crate) const SECRET_HASH: &str = "pennant.dev/secret-hash";
/// Annotation on a StatefulSet: its [`ReplicaGroupSpec`](super::ReplicaGroupSpec), as JSON.
pub(crate) const GROUP: &str = "pennant.dev/group";
/// Label on a PVC or a VolumeSnapshot: it stores a backup, which only WipeOut deletes.
pub(crate) const BACKUP: &str = "pennant.dev/backup";
/// Label on a hub Secret: the UID of the database whose generated values it stores.
pub(crate) const GENERATED_FOR: &str = "pennant.dev/generated-for";
/// Finalizer on a database: removed after its termination policy has been applied.
pub(crate) const FINALIZER: &str = "pennant.dev/database";

/// Annotation on a database: a JSON object of variables for every container.
pub(crate) const EXTRA_ENV: &str = "kubeblocks.io/extra-env";
/// Annotation on a database: the backups that it is restored from.
pub(crate) const RESTORE_FROM_BACKUP: &str = "kubeblocks.io/restore-from-backup";
/// Annotation on a retained PVC: the halted database that it belonged to.
pub(crate) const LAST_APPLIED_CLUSTER: &str = "apps.kubeblocks.io/last-applied-cluster";
/// Annotation on a database: `true` allows it to adopt retained PVCs of a different ClusterVersion.
pub(crate) const ALLOW_OTHER_VERSION: &str = "clusters.apps.kubeblocks.io/allow-inconsistent-cv";
/// Annotation on a database: `true` allows it to adopt retained PVCs although its resources differ.
pub(crate) const ALLOW_OTHER_RESOURCES: &str =
    "clusters.apps.kubeblocks.io/allow-inconsistent-resource";

/// Label: `kubeblocks`, which definitions and their scripts select on.
pub(crate) const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// Label: the ClusterDefinition's name.
pub(crate) const DEFINITION: &str = "app.kubernetes.io/name";
/// Label: the database's name.
pub(crate) const INSTANCE: &str = "app.kubernetes.io/instance";
/// Label: the component's name.
pub(crate) const COMPONENT: &str = "apps.kubeblocks.io/component-name";
/// Label: the component definition's name.
pub(crate) const COMPONENT_DEFINITION: &str = "app.kubernetes.io/component";
/// Label on a pod: the component definition's workload type.
pub(crate) const WORKLOAD_TYPE: &str = "apps.kubeblocks.io/workload-type";
/// Label on a PVC: the name of its volumeClaimTemplate.
pub(crate) const PVC_TEMPLATE: &str = "apps.kubeblocks.io/vct-name";
/// Label on a pod: its role in the replica group.
pub const ROLE: &str = "kubeblocks.io/role";
/// Label on a pod: the access mode of its role.
pub(crate) const ACCESS_MODE: &str = "rsm.workloads.kubeblocks.io/access-mode";
/// Label: `Retain` prevents deletion under every termination policy.
pub(crate) const BACKUP_PROTECTION: &str = "kubeblocks.io/backup-protection";
