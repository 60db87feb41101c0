apiVersion: v2
name: rackem
description: The controllers of the rackem gang scheduler, and its topology service
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
