"""End-user tools: photo correction, viewpoint audits and ImageNet-V+ generation."""
