# conda env create -f environment.yml
# RAPIDS comes from pip, since conda-forge does not carry cuDF and cuML. It needs a CUDA 13 driver.
name: gpuprior
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - .[rapids,s3,delta]
