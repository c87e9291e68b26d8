from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="tfckpt-hooks",
    version="0.1.0",
    description="TensorFlow Estimator checkpoints that survive Google Cloud Storage outages",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.8",
    packages=find_packages(include=["tfckpt_hooks", "tfckpt_hooks.*"]),
    package_data={"tfckpt_hooks": ["py.typed", "*.gin"]},
    zip_safe=False,
    # T5 environments are fragile: these bounds are low so that installing upgrades nothing.
    install_requires=[
        "click>=7",
        "cramjam>=2.3",
        "google-auth>=1.18",
        "google-cloud-storage>=1.29",
        "google-crc32c>=1.1",
        "protobuf>=3.12",
        "requests",
        "tqdm>=4.40",
    ],
    extras_require={
        "export": ["gin-config>=0.3", "numpy>=1.17"],
        "t5": ["t5>=0.6", "tensorflow>=2.2,<2.16"],
        "tensorflow": ["tensorflow>=2.2,<2.16"],
        "testing": ["cryptography", "pytest"],
    },
    entry_points={
        "console_scripts": ["tfckpt = tfckpt_hooks.cli.main:main"],
        "pytest11": ["tfckpt_hooks = tfckpt_hooks.testing.plugin"],
    },
    classifiers=[
        "Development Status :: 4 - Beta",
        "Framework :: Pytest",
        "Operating System :: POSIX",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
