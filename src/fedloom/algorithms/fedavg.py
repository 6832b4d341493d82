"""FedAvg: McMahan, Moore, Ramage, Hampson and Agüera y Arcas, "Communication-Efficient Learning of Deep
Networks from Decentralized Data", AISTATS 2017.

Each selected client trains the global model w on its own data; w ← Σ n_i θ_i / Σ n_i over those that report.
The base classes already do exactly this.
"""

from fedloom.core import api as fl

fl.register("fedavg", family="global", paper="McMahan et al., AISTATS 2017", privacy=("client", "sample"))
