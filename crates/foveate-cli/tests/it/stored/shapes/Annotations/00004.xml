<annotation>
<filename>00004.jpg</filename>
<size><width>64</width><height>64</height><depth>3</depth></size>
<object><name>square</name><bndbox><xmin>46</xmin><ymin>24</ymin><xmax>60</xmax><ymax>38</ymax></bndbox></object>
<object><name>circle</name><bndbox><xmin>6</xmin><ymin>3</ymin><xmax>30</xmax><ymax>27</ymax></bndbox></object>
</annotation>
