//! The hub's ServiceAccount on a member, with the object names that Karmada uses.
//!
//! Each token is bound to an empty Secret, so deleting that Secret revokes the token. The Secret is
//! labelled with the hub's UID, since another hub or Karmada may share the ServiceAccount.

use anyhow::Context;
use serde_json::{Value, json};

use super::join::UndoLog;
use super::rbac::RbacRules;
use crate::api::object::ObjectExt;
use crate::api::{self, CLUSTER_ROLE, KnownResource};
use crate::runtime::client::{
    ApiRequest, Client, ListQuery, ServedResource, build_object_path, ignore_not_found,
};
use crate::runtime::stderr::print_stderr;

const RBAC_API_VERSION: &str = "rbac.authorization.k8s.io/v1";
const CLUSTER_ROLE_BINDING: KnownResource = KnownResource {
    kind: "ClusterRoleBinding",
    plural: "clusterrolebindings",
    ..CLUSTER_ROLE
};
const ROLE: KnownResource = KnownResource {
    api_version: RBAC_API_VERSION,
    kind: "Role",
    plural: "roles",
    namespaced: true,
};
const ROLE_BINDING: KnownResource = KnownResource {
    kind: "RoleBinding",
    plural: "rolebindings",
    ..ROLE
};
const SERVICE_ACCOUNT_ANNOTATION: &str = "kubernetes.io/service-account.name";
const TOKEN_OWNER_LABEL: &str = "pennant.dev/token-for";

/// A ServiceAccount on a member, with a ClusterRole and Roles that share one name.
pub(super) struct AccountRoles<'a> {
    /// A client with administrator permissions.
    pub(super) member_client: &'a Client,
    pub(super) namespace: &'a str,
    pub(super) account_name: String,
    pub(super) role_name: String,
}

impl AccountRoles<'_> {
    /// Applies the ServiceAccount and its roles. `undo_log` records all but the Namespaces, whose
    /// deletion could take other objects with it.
    pub(crate) async fn create_with_rules(
        &self,
        rules: &RbacRules,
        undo_log: &mut UndoLog,
    ) -> anyhow::Result<()> {
        self.apply_object(api::NAMESPACE, "", self.namespace, json!({}), None)
            .await?;
        self.apply_object(
            api::SERVICE_ACCOUNT,
            self.namespace,
            &self.account_name,
            json!({}),
            Some(undo_log),
        )
        .await?;
        for (namespace, rules) in &rules.by_namespace {
            self.apply_object(api::NAMESPACE, "", namespace, json!({}), None)
                .await?;
            self.apply_role_and_binding([ROLE, ROLE_BINDING], namespace, rules, undo_log)
                .await?;
        }
        self.apply_role_and_binding(
            [CLUSTER_ROLE, CLUSTER_ROLE_BINDING],
            "",
            &rules.cluster_wide,
            undo_log,
        )
        .await
    }

    /// Deletes the ServiceAccount's Roles in the namespaces that `rules` does not have.
    pub(crate) async fn delete_unused_roles(&self, rules: &RbacRules) -> anyhow::Result<()> {
        self.delete_namespaced_roles(|namespace| {
            (rules.by_namespace.iter())
                .all(|(retained_namespace, _)| retained_namespace != namespace)
        })
        .await
    }

    async fn apply_role_and_binding(
        &self,
        [role, role_binding]: [KnownResource; 2],
        namespace: &str,
        rules: &[Value],
        undo_log: &mut UndoLog,
    ) -> anyhow::Result<()> {
        let binding = json!({
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": role.kind,
                "name": self.role_name,
            },
            "subjects": [{
                "kind": api::SERVICE_ACCOUNT.kind,
                "namespace": self.namespace,
                "name": self.account_name,
            }],
        });
        self.apply_object(
            role,
            namespace,
            &self.role_name,
            json!({"rules": rules}),
            Some(undo_log),
        )
        .await?;
        self.apply_object(
            role_binding,
            namespace,
            &self.role_name,
            binding,
            Some(undo_log),
        )
        .await
    }

    pub(super) async fn apply_object(
        &self,
        kind: KnownResource,
        namespace: &str,
        name: &str,
        mut object: Value,
        undo_log: Option<&mut UndoLog>,
    ) -> anyhow::Result<()> {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind.kind.into();
        object["metadata"] = json!({"name": name});
        let mut path = build_object_path(kind, namespace, name);
        if let Some(undo_log) = undo_log {
            (undo_log.record_object(self.member_client, &path).await).with_context(|| {
                format!(
                    "cannot read {} on the member",
                    kind.build_key(namespace, name)
                )
            })?;
        }
        // A separate field manager, so that this apply never removes fields that the hub owns.
        path += "?fieldManager=pennant-join";
        let result = self
            .member_client
            .send_request(ApiRequest::apply(path, object.to_string()).with_force())
            .await;
        result.map(drop).with_context(|| {
            format!(
                "cannot apply {} on the member",
                kind.build_key(namespace, name)
            )
        })
    }

    /// Deletes the Role and RoleBinding in each namespace that `filter` accepts.
    async fn delete_namespaced_roles(&self, filter: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        for kind in [ROLE_BINDING, ROLE] {
            let query = ListQuery {
                field_selector: format!("metadata.name={}", self.role_name),
                ..ListQuery::new(kind)
            };
            for object in self
                .member_client
                .list_objects(&query)
                .await?
                .iter()
                .filter(|object| filter(object.namespace()))
            {
                self.delete_object(kind, object.namespace(), object.name())
                    .await?;
            }
        }
        Ok(())
    }

    /// Deletes the ServiceAccount and all its roles. Returns whether the ServiceAccount existed.
    pub(super) async fn delete_account_and_roles(&self) -> anyhow::Result<bool> {
        // The account goes last, so that a repeated command finds it after a failure.
        self.delete_object(CLUSTER_ROLE_BINDING, "", &self.role_name)
            .await?;
        self.delete_object(CLUSTER_ROLE, "", &self.role_name)
            .await?;
        self.delete_namespaced_roles(|_| true).await?;
        self.delete_object(api::SERVICE_ACCOUNT, self.namespace, &self.account_name)
            .await
    }

    /// Returns whether the object existed.
    pub(super) async fn delete_object(
        &self,
        kind: KnownResource,
        namespace: &str,
        name: &str,
    ) -> anyhow::Result<bool> {
        let deleted = ignore_not_found(
            self.member_client
                .send_request(ApiRequest::delete(
                    build_object_path(kind, namespace, name),
                    None,
                ))
                .await,
        );
        Ok(deleted
            .with_context(|| {
                format!(
                    "cannot delete {} on the member",
                    kind.build_key(namespace, name)
                )
            })?
            .is_some())
    }
}

pub(crate) struct MemberServiceAccount<'a> {
    /// A client with administrator permissions.
    pub(crate) member_client: &'a Client,
    pub(crate) namespace: &'a str,
    pub(crate) cluster_name: &'a str,
    /// The `kube-system` UID of the hub's API server.
    pub(crate) hub_uid: &'a str,
}

impl MemberServiceAccount<'_> {
    pub(crate) fn format_name(&self) -> String {
        format!("karmada-{}", self.cluster_name)
    }

    pub(super) fn to_roles(&self) -> AccountRoles<'_> {
        AccountRoles {
            member_client: self.member_client,
            namespace: self.namespace,
            account_name: self.format_name(),
            role_name: format!("karmada-controller-manager:{}", self.format_name()),
        }
    }

    /// Creates the empty Secret that new tokens are bound to.
    pub(crate) async fn create_bound_secret(
        &self,
        secret_name: &str,
        undo_log: &mut UndoLog,
    ) -> anyhow::Result<Value> {
        let path = build_object_path(api::SECRET, self.namespace, secret_name);
        undo_log.record_object(self.member_client, &path).await?;
        let metadata = json!({
            "name": secret_name,
            "labels": {TOKEN_OWNER_LABEL: self.hub_uid},
            "annotations": {SERVICE_ACCOUNT_ANNOTATION: self.format_name()},
        });
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata});
        let request = ApiRequest::create(
            ServedResource::from(api::SECRET).build_collection_path(self.namespace),
            &secret,
        );
        self.member_client
            .request_json(request)
            .await
            .with_context(|| {
                format!(
                    "cannot create a Secret in namespace {} on the member",
                    self.namespace
                )
            })
    }

    /// Deletes the bound Secrets of this hub that `filter` accepts. Returns whether the
    /// ServiceAccount has other token Secrets.
    pub(crate) async fn revoke_tokens(
        &self,
        filter: impl Fn(&Value) -> bool,
    ) -> anyhow::Result<bool> {
        let query = ListQuery {
            namespace: self.namespace.to_owned(),
            metadata_only: true,
            ..ListQuery::new(api::SECRET)
        };
        let mut has_other_tokens = false;
        for secret in self.member_client.list_objects(&query).await? {
            if secret.get_annotation(SERVICE_ACCOUNT_ANNOTATION) != Some(&self.format_name()) {
                continue;
            }
            if secret.get_label(TOKEN_OWNER_LABEL) == Some(self.hub_uid) && filter(&secret) {
                self.to_roles()
                    .delete_object(api::SECRET, self.namespace, secret.name())
                    .await?;
            } else {
                has_other_tokens = true;
            }
        }
        Ok(has_other_tokens)
    }

    /// Revokes this hub's tokens, then deletes the ServiceAccount and its roles if no tokens
    /// remain.
    pub(crate) async fn delete_if_unused(&self) -> anyhow::Result<()> {
        let account = api::SERVICE_ACCOUNT.build_key(self.namespace, &self.format_name());
        let path = build_object_path(api::SERVICE_ACCOUNT, self.namespace, account.name());
        if self.revoke_tokens(|_| true).await? {
            print_stderr!("{account} was not deleted: it has tokens that this hub did not create.");
        } else if self.member_client.get_object(path).await?.is_none() {
            // The roles may belong to an account of this name in another namespace.
            print_stderr!("{account} not found on the member; check --cluster-namespace.");
        } else {
            self.to_roles().delete_account_and_roles().await?;
        }
        Ok(())
    }
}
