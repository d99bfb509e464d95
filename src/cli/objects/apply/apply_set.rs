//! ApplySets as specified by Kubernetes: each member object has a label, and a parent object lists
//! the kinds and namespaces of the members.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::api::labels::{APPLY_SET_ID, FIELD_MANAGER};
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::api::{self, KnownResource};

const TOOLING_ANNOTATION: &str = "applyset.kubernetes.io/tooling";
const GROUP_KINDS_ANNOTATION: &str = "applyset.kubernetes.io/contains-group-kinds";
const ADDITIONAL_NAMESPACES_ANNOTATION: &str = "applyset.kubernetes.io/additional-namespaces";

/// The value of `--applyset`.
#[derive(Clone, Debug)]
pub(crate) struct ParentReference {
    kind: KnownResource,
    name: String,
}

impl FromStr for ParentReference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (resource, name) = text.split_once('/').unwrap_or(("secret", text));
        let kind = match resource.to_lowercase().as_str() {
            "secret" | "secrets" => api::SECRET,
            "configmap" | "configmaps" | "cm" => api::CONFIG_MAP,
            _ => bail!("the ApplySet parent must be a secret or a configmap, not {resource:?}"),
        };
        ensure!(
            !name.is_empty(),
            "the ApplySet parent name must not be empty"
        );
        Ok(Self {
            kind,
            name: name.to_owned(),
        })
    }
}

/// The kinds and namespaces in which an ApplySet may have members.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ApplySetScope {
    pub(crate) kinds: BTreeSet<GroupKind>,
    pub(crate) namespaces: BTreeSet<String>,
}

impl ApplySetScope {
    /// Extends the scope to cover `keys`.
    pub(crate) fn with_members<'a>(
        mut self,
        keys: impl IntoIterator<Item = &'a ObjectKey>,
    ) -> Self {
        for key in keys {
            self.kinds.insert(key.group_kind().clone());
            if !key.namespace().is_empty() {
                self.namespaces.insert(key.namespace().to_owned());
            }
        }
        self
    }
}

/// The identity of one ApplySet.
pub(crate) struct ApplySet {
    pub(crate) parent_kind: KnownResource,
    pub(crate) parent: ObjectKey,
    pub(crate) id: String,
}

impl ApplySet {
    pub(crate) fn new(reference: &ParentReference, namespace: &str) -> Self {
        let ParentReference { kind, name } = reference;
        // The last segment is the parent's API group, which is empty for both kinds.
        let hash = Sha256::digest(format!("{name}.{namespace}.{}.", kind.kind));
        let id = format!("applyset-{}-v1", BASE64_URL_SAFE_NO_PAD.encode(hash));
        Self {
            parent_kind: *kind,
            parent: kind.build_key(namespace, name),
            id,
        }
    }

    /// Reads the scope that the stored `parent` records. Fails if that object is not this set's
    /// parent.
    pub(crate) fn parse_scope(&self, parent: &Value) -> anyhow::Result<ApplySetScope> {
        ensure!(
            parent.get_label(APPLY_SET_ID) == Some(&self.id),
            "{} exists and is not the parent of an ApplySet; pass another name to --applyset",
            self.parent
        );
        let tooling = parent
            .get_annotation(TOOLING_ANNOTATION)
            .unwrap_or_default();
        ensure!(
            tooling.split('/').next() == Some(FIELD_MANAGER),
            "the ApplySet {} is managed by {tooling:?}; to adopt it, set its annotation \
             {TOOLING_ANNOTATION} to {:?}",
            self.parent,
            format_tooling()
        );
        let split_annotation = |name| {
            parent
                .get_annotation(name)
                .unwrap_or_default()
                .split(',')
                .map(str::trim)
                .filter(|item| !item.is_empty())
        };
        let parse_kind = |text: &str| {
            let (kind, group) = text.split_once('.').unwrap_or((text, ""));
            GroupKind {
                group: group.to_owned(),
                kind: kind.to_owned(),
            }
        };
        let namespaces =
            split_annotation(ADDITIONAL_NAMESPACES_ANNOTATION).chain([self.parent.namespace()]);
        Ok(ApplySetScope {
            kinds: split_annotation(GROUP_KINDS_ANNOTATION)
                .map(parse_kind)
                .collect(),
            namespaces: namespaces.map(str::to_owned).collect(),
        })
    }

    /// Builds the manifest of the parent object that records `scope`.
    pub(crate) fn build_parent(&self, scope: &ApplySetScope) -> Value {
        let format_kind = |GroupKind { group, kind }: &GroupKind| {
            format!("{kind}.{group}").trim_end_matches('.').to_owned()
        };
        let mut kinds: Vec<String> = scope.kinds.iter().map(format_kind).collect();
        kinds.sort();
        let namespaces = scope.namespaces.iter().map(String::as_str);
        let additional: Vec<&str> = namespaces
            .filter(|namespace| *namespace != self.parent.namespace())
            .collect();
        json!({
            "apiVersion": self.parent_kind.api_version,
            "kind": self.parent_kind.kind,
            "metadata": {
                "name": self.parent.name(),
                "namespace": self.parent.namespace(),
                "labels": {APPLY_SET_ID: self.id},
                "annotations": {
                    TOOLING_ANNOTATION: format_tooling(),
                    GROUP_KINDS_ANNOTATION: kinds.join(","),
                    ADDITIONAL_NAMESPACES_ANNOTATION: additional.join(","),
                },
            },
        })
    }
}

fn format_tooling() -> String {
    format!("{FIELD_MANAGER}/v{}", env!("CARGO_PKG_VERSION"))
}
